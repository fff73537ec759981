//! The cloud controller: watches Kubernetes and applies plans.
