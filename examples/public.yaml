# The common case: a new public IP, a load-balancing rule with a probe, and a security rule that admits the Internet.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: LoadBalancer
  selector:
    app: web
  ports:
    - name: http
      port: 80
      targetPort: 8080
