//! The least time that Azure allows for a job: its longest chain of writes, and the waits for ARM's buckets.
//!
//! Reads, polls and Kubernetes are taken to cost nothing.

use super::job::{Job, Work};
use super::pace::Pace;
use super::pace::Resource::{LoadBalancer, Machine, PublicIp, RouteTable, ScaleSet, SecurityGroup};
use super::services::RIVALS_SHARE;

/// ARM's bucket of writes. That of deletes has the same dimensions, and no provider's runs dry first in these jobs.
const BUCKET_SIZE: f64 = 200.0;
const REFILL_PER_SECOND: f64 = 10.0;

/// In seconds. `None` for a job that needs no write.
pub fn of(job: &Job, pace: Pace) -> Option<f64> {
    let [ip, group, balancer] = [PublicIp, SecurityGroup, LoadBalancer].map(|it| pace.seconds(it));
    // A frontend and a security rule both name the IP, and neither needs the other.
    let both = balancer.max(group);
    let wait = |writes| if job.stage.is_throttled { bucket_wait(writes, 1.0) } else { 0.0 };
    Some(match job.work {
        Work::Create(count) => wait(count) + ip + both,
        Work::Restart | Work::BesideRefused(_) => ip + both,
        Work::Contested(count) => bucket_wait(count, 1.0 - RIVALS_SHARE) + ip + both,
        // The restriction must be in place before the frontend takes traffic.
        Work::CreateRestricted => ip + group + balancer,
        // An address is released only when no frontend has it and no rule admits it.
        Work::Delete(count) => both + wait(count) + ip,
        Work::Stream { count, spacing } => {
            // Either one write waits for the last Service, or some Service just misses a write and waits for its end.
            let spacing = spacing.as_secs_f64();
            let whole_stream = spacing * count.saturating_sub(1) as f64;
            ip + whole_stream.min((both - spacing).max(0.0)) + both
        }
        Work::First => {
            // The scale set's model and its machines need the pool, and not each other.
            let machines = wait(job.stage.nodes()) + pace.seconds(Machine);
            ip + group.max(balancer + machines.max(pace.seconds(ScaleSet)))
        }
        Work::Join(_) => pace.seconds(RouteTable),
        // One write takes all the disks of a machine.
        Work::Attach(count) => wait(count.min(job.stage.nodes())) + pace.seconds(Machine),
        Work::BadEdit(_) | Work::Heartbeats(_) | Work::NodeCommand | Work::Refresh { .. } => {
            return None;
        }
    })
}

/// The seconds until a client with this share of a full bucket may send the last of so many writes.
fn bucket_wait(writes: usize, share: f64) -> f64 {
    (writes as f64 / share - BUCKET_SIZE).max(0.0) / REFILL_PER_SECOND
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::bench::stage::Stage;

    fn floors(work: Work, stage: Stage) -> [Option<f64>; 2] {
        Pace::ALL.map(|pace| of(&work.on(stage), pace).map(|it| (it * 10.0).round() / 10.0))
    }

    #[test]
    fn a_floor_is_the_longest_chain_of_writes() {
        for (work, expected) in [
            (Work::Create(100), [23.0, 2.0]),
            (Work::Delete(100), [23.0, 2.0]),
            (Work::CreateRestricted, [28.0, 3.0]),
            (Work::First, [38.0, 3.0]),
            (Work::Attach(80), [15.0, 1.0]),
        ] {
            assert_eq!(floors(work, Stage::EMPTY), expected.map(Some));
        }
        assert_eq!(floors(Work::Heartbeats(1), Stage::EMPTY), [None; 2]);
    }

    #[test]
    fn writes_beyond_the_bucket_wait_for_its_refill() {
        let unthrottled = Stage { is_throttled: false, ..Stage::EMPTY };
        assert_eq!(floors(Work::Create(300), Stage::EMPTY), [Some(33.0), Some(12.0)]);
        assert_eq!(floors(Work::Create(300), unthrottled), [Some(23.0), Some(2.0)]);
        assert_eq!(floors(Work::Contested(100), Stage::EMPTY), [Some(33.0), Some(12.0)]);
    }

    #[test]
    fn in_a_stream_longer_than_a_write_some_service_waits_for_two() {
        let stream = |count| Work::Stream { count, spacing: Duration::from_millis(200) };
        assert_eq!(floors(stream(250), Stage::EMPTY), [Some(42.8), Some(2.8)]);
        assert_eq!(floors(stream(26), Stage::EMPTY), [Some(28.0), Some(2.8)]);
        assert_eq!(floors(stream(1), Stage::EMPTY), [Some(23.0), Some(2.0)]);
    }
}
