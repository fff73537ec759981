//! Another client of the same subscription, which draws on the same buckets.

use std::time::Duration;

use crate::Sim;
use crate::throttle::shared_buckets;

const TICK: Duration = Duration::from_millis(50);

impl Sim {
    /// Uses `share` of the buckets of ARM and of Network, under the identity `client`, until it is dropped: that part
    /// of each bucket at once, and then that part of its refill. Its calls are not logged.
    pub async fn compete(self, client: &str, share: f64) {
        let mut buckets = shared_buckets(client).map(|it| (it.0.size * share, it));
        loop {
            for (owed, bucket) in &mut buckets {
                let azure = &mut *self.lock();
                let (now, one) = (azure.clock.now(), std::slice::from_ref(bucket));
                // What it is refused, it asks for again.
                while *owed >= 1.0 && azure.buckets.take(one, now).is_ok() {
                    *owed -= 1.0;
                }
                *owed += bucket.0.per_second * share * TICK.as_secs_f64();
            }
            tokio::time::sleep(TICK).await;
        }
    }
}
