# values.schema.json refuses a key that is not known. A null removes a default.
image:
  # Where you pushed the images of `cargo xtask image`: lazuli-controller, lazuli-node and lazuli-disk.
  # The default is their name in the archives, for machines that have loaded those.
  registry: localhost
  # One image for every component instead, such as the one that the Dockerfile builds.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # For every component, each like {name: registry}.
  pullSecrets: []

# Names and tags the cluster's resources in Azure. When taking over a cluster, keep the name it has.
clusterName: kubernetes
logVerbosity: 2

# Where azure.json comes from: a file on the hosts, or else a Secret in the release's namespace.
cloudConfig:
  hostPath: /etc/kubernetes/azure.json
  secretName: ""
  secretKey: cloud-config
  # Other files or folders of the hosts that the login needs, such as aadClientCertPath or
  # AZURE_ENVIRONMENT_FILEPATH. A certificate that is replaced while pods run needs a folder of its own.
  extraHostPaths: []

# From Kubernetes 1.30, admission policies hold the pods on each Node to their own fields of their own Node.
confineNodes: true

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
  priorityClassName: system-cluster-critical
  affinity: {}
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  # Or minAvailable, which then wins.
  podDisruptionBudget: {enabled: false, maxUnavailable: 1}

# Initialises each Linux Node from instance metadata. Without it, the controller initialises all
# Nodes through Azure Resource Manager.
node:
  enabled: true
  # Keeps pods off a new Node until its route exists. Needs controller.configureCloudRoutes.
  waitRoutes: false
  # Serves the probes, on the host's loopback address.
  securePort: 10263
  scheduledEvents:
    # Reports the maintenance and the spot evictions that Azure announces for the machine.
    enabled: true
    # Evicts the Node's pods before such an event. Each Node's pod may then evict any pod of the cluster.
    evictPods: false
    # Lets Azure start the event early.
    approve: false
  # Passes health probes on to kube-proxy, without the PROXY header that a private link service adds.
  healthProbeProxy:
    enabled: false
    healthCheckPort: 10356
    targetPort: 10256
    resources:
      requests: {cpu: 10m, memory: 16Mi}
  extraArgs: []
  env: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  affinity: {}
  podLabels: {}
  podAnnotations: {}

# Refuses at `kubectl apply` what the controller would refuse, and warns of risky edits. It fails open.
webhook:
  enabled: false
  replicas: 2
  timeoutSeconds: 3
  # The namespaces whose Services it judges; all if empty.
  namespaceSelector: {}
  # A Secret with tls.crt and tls.key for RELEASE-webhook.NAMESPACE.svc. If empty, the chart makes one.
  tlsSecretName: ""
  # With that Secret: its authority in PEM, or annotations for the ValidatingWebhookConfiguration that have it injected.
  caBundle: ""
  annotations: {}
  extraArgs: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
  # env, nodeSelector and tolerations are the controller's unless they are set here.
  priorityClassName: ""
  affinity: {}
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  podDisruptionBudget: {enabled: false, maxUnavailable: 1}

# The rules of alerts.yaml as a PrometheusRule. It needs the Prometheus Operator's CRDs.
alerts:
  enabled: false
  # Labels for the object, to match your Prometheus's ruleSelector.
  labels: {}
  # The names of alerts to leave out.
  disabled: []

# Has the Prometheus Operator scrape the controller and the disk driver. It needs that operator's CRDs.
serviceMonitor:
  enabled: false
  # Labels for the object, to match your Prometheus's serviceMonitorSelector.
  labels: {}
  # Prometheus's own if empty.
  interval: ""
  # For a controller with --tls-cert-file. If empty, its certificate is not checked.
  tlsConfig: {}

# dashboard.json in a ConfigMap, for Grafana's sidecar to load.
dashboard:
  enabled: false
  # The release's if empty.
  namespace: ""
  # If empty, grafana_dashboard: "1".
  labels: {}
  annotations: {}

# The CSI driver for Azure disks. Remove azuredisk-csi-driver before turning it on.
disk:
  enabled: false
  driverName: disk.csi.azure.com
  controller:
    replicas: 2
    # Both are ports of the host.
    healthPort: 29602
    metricsPort: 29604
    extraArgs: []
    env: []
    extraVolumes: []
    extraVolumeMounts: []
    resources:
      requests: {cpu: 10m, memory: 32Mi}
    nodeSelector:
      kubernetes.io/os: linux
    tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      - {key: node-role.kubernetes.io/master, operator: Exists}
    priorityClassName: system-cluster-critical
    affinity: {}
    topologySpreadConstraints: []
    podLabels: {}
    podAnnotations: {}
    podDisruptionBudget: {enabled: false, maxUnavailable: 1}
  node:
    # Gives each node azure.json, to ask Azure how many disks its size takes. Without, it estimates.
    useCloudConfig: true
    kubeletPath: /var/lib/kubelet
    healthPort: 29603
    metricsPort: 29605
    extraArgs: []
    env: []
    extraVolumes: []
    extraVolumeMounts: []
    # mkfs and fsck count against a memory limit.
    resources:
      requests: {cpu: 10m, memory: 32Mi}
    nodeSelector:
      kubernetes.io/os: linux
    tolerations:
      - operator: Exists
    priorityClassName: system-node-critical
    affinity: {}
    podLabels: {}
    podAnnotations: {}
  sidecars:
    repository: registry.k8s.io/sig-storage
    resources:
      requests: {cpu: 10m, memory: 20Mi}
    provisioner:
      image: csi-provisioner:v6.3.0
      args: [--timeout=30s, --extra-create-metadata, --strict-topology, --worker-threads=100, --kube-api-qps=50, --kube-api-burst=100]
    attacher:
      image: csi-attacher:v4.12.0
      # Each waiting attach takes a worker, and only those that wait together share a write.
      args: [--timeout=600s, --worker-threads=1000, --kube-api-qps=200, --kube-api-burst=400]
    resizer:
      image: csi-resizer:v2.2.1
      args: [--timeout=240s, --handle-volume-inuse-error=false]
    # Needs the snapshot CRDs and controller, which this chart does not install. An empty image leaves it out.
    snapshotter:
      image: csi-snapshotter:v8.6.0
      args: [--timeout=1200s, --extra-create-metadata]
    registrar:
      image: csi-node-driver-registrar:v2.17.0
      args: []
    livenessprobe:
      image: livenessprobe:v2.19.0
      args: [--probe-timeout=10s]

# Node groups for the stock cluster-autoscaler, which this chart does not install.
autoscaler:
  enabled: false
  # Each like 1:10:pool1.
  nodes: []
  # Each like label:autoscaled=true.
  discovery: []
  # Required: a Secret with tls.crt and tls.key for the Service's name, and the ca.crt that signs
  # cluster-autoscaler's client certificate. Whoever has such a certificate can delete machines.
  tlsSecretName: ""
  extraArgs: []
  env: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  nodeSelector:
    node-role.kubernetes.io/control-plane: ""
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node-role.kubernetes.io/master, operator: Exists}
  priorityClassName: system-cluster-critical
  affinity: {}
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  podDisruptionBudget: {enabled: false, maxUnavailable: 1}
