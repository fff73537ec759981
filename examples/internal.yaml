# A private address from the Nodes' subnet, on the cluster's internal load balancer.
apiVersion: v1
kind: Service
metadata:
  name: database
  annotations:
    service.beta.kubernetes.io/azure-load-balancer-internal: "true"
spec:
  type: LoadBalancer
  selector:
    app: database
  ports:
    - name: postgres
      port: 5432
