# For `cargo xtask lab`: a web server on each Node that says where it runs and whom it sees.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hello
spec:
  selector:
    matchLabels: {app: hello}
  template:
    metadata:
      labels: {app: hello}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: localhost/toolbox:lab
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          command:
            - sh
            - -c
            - |
              mkdir -p /www/cgi-bin && cd /www/cgi-bin
              cat > index.cgi <<'END'
              #!/bin/sh
              printf 'Content-Type: text/plain\r\n\r\n%s saw %s\n' "$NODE" "$REMOTE_ADDR"
              END
              chmod +x index.cgi
              exec httpd -f -p 8080 -h /www
          readinessProbe:
            tcpSocket: {port: 8080}
---
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  type: LoadBalancer
  ipFamilyPolicy: PreferDualStack
  selector: {app: hello}
  ports:
    - {name: http, port: 80, targetPort: 8080}
