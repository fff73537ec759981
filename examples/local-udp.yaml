# UDP, sent only to Nodes that run one of the pods, so that the pods see the client's address.
# Azure finds those Nodes by probing the Service's health-check node port.
apiVersion: v1
kind: Service
metadata:
  name: dns
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  selector:
    app: dns
  ports:
    - name: dns
      port: 53
      protocol: UDP
