apiVersion: v2
name: lazuli
description: Kubernetes' Azure integration as one binary
type: application
version: 0.1.0
appVersion: 0.1.0
