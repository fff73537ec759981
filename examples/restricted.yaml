# A public address whose security rule admits these ranges instead of the Internet.
apiVersion: v1
kind: Service
metadata:
  name: admin
spec:
  type: LoadBalancer
  loadBalancerSourceRanges:
    - 198.51.100.0/24
    - 203.0.113.7/32
  selector:
    app: admin
  ports:
    - name: https
      port: 443
      targetPort: 8443
