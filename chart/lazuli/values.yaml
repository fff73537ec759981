image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Names and tags the cluster's resources in Azure. When taking over a cluster, keep the name it has.
clusterName: kubernetes
logVerbosity: 2

# Where azure.json comes from: a file on the hosts, or else a Secret in the release's namespace.
cloudConfig:
  hostPath: /etc/kubernetes/azure.json
  secretName: ""
  secretKey: cloud-config

# Mounts a ServiceAccount token for Microsoft Entra workload identity at
# /var/run/secrets/azure/tokens/azure-identity-token.
workloadIdentity: false

controller:
  enabled: true
  replicas: 2
  # One range, or one for each family, separated by a comma.
  clusterCIDR: 10.244.0.0/16
  # Ranges that no Node is given.
  serviceCIDR: ""
  # Both are false with Azure CNI.
  allocateNodeCIDRs: true
  configureCloudRoutes: true
  securePort: 10268
  extraArgs: []
  env: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  nodeSelector:
    node-role.kubernetes.io/control-plane: ""
  # The controller is what lifts the last three from a new cluster's first Node.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node-role.kubernetes.io/master, operator: Exists}
    - {key: node-role.kubernetes.io/etcd, operator: Exists}
    - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists}

# Initialises each Linux Node from instance metadata. Without it, the controller initialises all
# Nodes through Azure Resource Manager.
node:
  enabled: true
  # Keeps pods off a new Node until its route exists. Needs controller.configureCloudRoutes.
  waitRoutes: false
  # Serves the probes, on the host's loopback address.
  securePort: 10263
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
