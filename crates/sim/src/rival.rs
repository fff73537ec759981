//! Another client of the same subscription, which draws on the same buckets.

use std::time::Duration;

use tokio::time::Instant;

use crate::Sim;
use crate::throttle::shared_buckets;

const TICK: Duration = Duration::from_millis(50);

impl Sim {
    /// Uses `share` of the buckets of ARM and of Network, under the identity `client`, until it is dropped: that part
    /// of each bucket at once, and then that part of its refill. Its calls are not logged.
    pub async fn compete(self, client: &str, share: f64) {
        let mut buckets = shared_buckets(client).map(|it| (it.0.size * share, it));
        let mut last_tick = Instant::now();
        loop {
            // On a busy machine a tick comes late, and the rival must not take less for that.
            let before = std::mem::replace(&mut last_tick, Instant::now());
            for (owed, bucket) in &mut buckets {
                *owed += bucket.0.per_second * share * (last_tick - before).as_secs_f64();
                let azure = &mut *self.lock();
                let (now, one) = (azure.clock.now(), std::slice::from_ref(bucket));
                // What it is refused, it asks for again.
                while *owed >= 1.0 && azure.buckets.take(one, now).is_ok() {
                    *owed -= 1.0;
                }
            }
            tokio::time::sleep(TICK).await;
        }
    }
}
