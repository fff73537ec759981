use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Label = [(&'static str, &'static str); 1];

/// The controllers' metrics. They outlive a reload of the configuration.
#[derive(Clone)]
pub struct Metrics {
    durations: Family<Label, Histogram, fn() -> Histogram>,
    failures: Family<Label, Counter>,
    services: Family<Label, Gauge>,
    plans: Counter,
    held: Family<Label, Gauge>,
    plan_durations: Histogram,
    time_to_address: Histogram,
    drift: Family<Label, Counter>,
    drifted: Gauge,
    unreachable: Family<Label, Gauge>,
    orphans: Family<Label, Gauge>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            durations: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.25, 2.0, 13))
            }),
            failures: Family::default(),
            services: Family::default(),
            plans: Counter::default(),
            held: Family::default(),
            plan_durations: Histogram::new(exponential_buckets(0.001, 2.0, 11)),
            time_to_address: Histogram::new(exponential_buckets(0.5, 2.0, 12)),
            drift: Family::default(),
            drifted: Gauge::default(),
            unreachable: Family::default(),
            orphans: Family::default(),
        }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "cloudprovider_azure_op_duration_seconds",
            "Time from seeing a change of a Service, pool or route until Azure confirmed it",
            self.durations.clone(),
        );
        registry.register(
            "cloudprovider_azure_op_failure_count",
            "Changes of a Service, pool or route that were refused",
            self.failures.clone(),
        );
        registry.register(
            "lazuli_brake_held",
            "Removals that the brake holds: of pool_members, routes or nodes",
            self.held.clone(),
        );
        registry.register(
            "lazuli_time_to_address_seconds",
            "Time from seeing a Service without an address until its status had one",
            self.time_to_address.clone(),
        );
        registry.register(
            "lazuli_drift",
            "Changes made outside Kubernetes that were repaired or reported",
            self.drift.clone(),
        );
        // An alert on an increase needs the zero before it.
        for action in ["repaired", "reported"] {
            self.drift.get_or_create(&[("action", action)]).inc_by(0);
        }
        registry.register(
            "lazuli_drifted_services",
            "Services that differ in Azure from what they ask for",
            self.drifted.clone(),
        );
        registry.register(
            "lazuli_unreachable_services",
            "Services that cannot be reached, by the reason in their condition LoadBalancerReachable",
            self.unreachable.clone(),
        );
        registry.register(
            "lazuli_orphans",
            "What is left in Azure of Services that no longer exist: a frontend, rule, probe, pool, public_ip or security_rule",
            self.orphans.clone(),
        );
        registry.register(
            "lazuli_services",
            "Services in the last plan that are ready, waiting or refused",
            self.services.clone(),
        );
        registry.register(
            "lazuli_plans",
            "Plans made for the cluster's Services",
            self.plans.clone(),
        );
        registry.register(
            "lazuli_plan_duration_seconds",
            "Time to make one plan for the cluster's Services",
            self.plan_durations.clone(),
        );
    }

    pub fn finished(&self, request: &'static str, took: Duration) {
        self.durations.get_or_create(&[("request", request)]).observe(took.as_secs_f64());
    }

    pub fn failed(&self, request: &'static str) {
        self.failures.get_or_create(&[("request", request)]).inc();
    }

    /// Also logs when the brake takes hold and when it lets go.
    pub fn braked(&self, what: &'static str, held: usize) {
        match (self.held.get_or_create(&[("what", what)]).set(held as i64), held) {
            (0, 1..) => {
                tracing::error!(what, held, "the brake holds removals: see --brake-percent")
            }
            (1.., 0) => tracing::info!(what, "the brake has let go"),
            _ => {}
        }
    }

    pub fn time_plan<T>(&self, plan: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let made = plan();
        self.plan_durations.observe(started.elapsed().as_secs_f64());
        made
    }

    pub fn got_address(&self, took: Duration) {
        self.time_to_address.observe(took.as_secs_f64());
    }

    pub fn drift(&self, action: &'static str) {
        self.drift.get_or_create(&[("action", action)]).inc();
    }

    pub fn drifted(&self, services: usize) {
        self.drifted.set(services as i64);
    }

    pub fn unreachable(&self, services: impl IntoIterator<Item = (&'static str, usize)>) {
        for (reason, count) in services {
            self.unreachable.get_or_create(&[("reason", reason)]).set(count as i64);
        }
    }

    pub fn orphans(&self, kind: &'static str, count: usize) {
        self.orphans.get_or_create(&[("kind", kind)]).set(count as i64);
    }

    pub fn planned(&self, services: impl IntoIterator<Item = (&'static str, usize)>) {
        self.plans.inc();
        for (outcome, count) in services {
            self.services.get_or_create(&[("outcome", outcome)]).set(count as i64);
        }
    }
}
