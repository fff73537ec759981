//! The first few of a burst of new resources go ahead, so that a lock on their group costs only their writes.
//!
//! What does not exist has no lock or role of its own. So an error about the scope of one creation holds
//! for the others there, and they end with it unsent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use azure::Scope;
use tokio::sync::watch;

use crate::errors::scope_wide_code;

const SCOUTS: usize = 4;
/// A refusal needs no operation, but a success takes seconds. So the rest wait for no success.
const HEAD_START: Duration = Duration::from_millis(200);
/// A creation after this long without one starts a new burst.
const LULL: Duration = Duration::from_secs(1);
/// It is shorter than the queue's pause after such an error, so that a retry reaches Azure.
const REFUSAL_HOLDS: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Bursts(BTreeMap<Scope, Burst>);

struct Burst {
    started: Instant,
    latest: Instant,
    count: usize,
    /// Azure's latest answer to a creation in the scope and its time, if that was such an error.
    refusal: watch::Sender<Option<(Instant, arm::Error)>>,
}

impl Bursts {
    pub fn create<F: Future<Output = arm::Result<()>>>(
        &mut self,
        scope: &Scope,
        call: F,
    ) -> impl Future<Output = arm::Result<()>> + use<F> {
        let now = crate::now();
        let new = || Burst { started: now, latest: now, count: 0, refusal: Default::default() };
        let burst = self.0.entry(scope.clone()).or_insert_with(new);
        if now - burst.latest >= LULL {
            (burst.started, burst.count) = (now, 0);
        }
        (burst.latest, burst.count) = (now, burst.count + 1);
        let start = Some(burst.started + HEAD_START).filter(|at| burst.count > SCOUTS && *at > now);
        let refusal = burst.refusal.clone();
        async move {
            if start.is_some() {
                crate::sleep_until(start).await;
            }
            let known = refusal.borrow().clone();
            if let Some((_, error)) = known.filter(|(at, _)| crate::now() - *at < REFUSAL_HOLDS) {
                return Err(error);
            }
            let result = call.await;
            let error = result.as_ref().err().filter(|it| scope_wide_code(it).is_some());
            refusal.send_replace(error.map(|it| (crate::now(), it.clone())));
            result
        }
    }
}

#[cfg(test)]
mod tests {
    use azure::ResourceGroup;
    use tokio::task::JoinSet;
    use tokio::time::sleep;

    use super::*;
    use crate::errors::tests::reply;

    /// Creates `count` resources at once, which Azure answers after `time`. Returns when each was sent, in
    /// milliseconds, and how many failed.
    async fn burst(
        bursts: &mut Bursts,
        count: usize,
        time: Duration,
        result: arm::Result<()>,
    ) -> (Vec<u128>, usize) {
        let scope = Scope::PublicIps(ResourceGroup { subscription: "s".into(), name: "rg".into() });
        let (start, sent) = (crate::now(), watch::Sender::new(Vec::new()));
        let call = |sent: watch::Sender<Vec<u128>>, result| async move {
            sent.send_modify(|all| all.push((crate::now() - start).as_millis()));
            sleep(time).await;
            result
        };
        let calls = (0..count).map(|_| bursts.create(&scope, call(sent.clone(), result.clone())));
        let results = JoinSet::from_iter(calls).join_all().await;
        (sent.borrow().clone(), results.iter().filter(|it| it.is_err()).count())
    }

    const QUICK: Duration = Duration::from_millis(50);

    #[tokio::test(start_paused = true)]
    async fn a_burst_follows_its_first_few_without_waiting_for_their_end() {
        let (sent, failed) = burst(&mut Bursts::default(), 6, 60 * QUICK, Ok(())).await;
        assert_eq!((sent, failed), (vec![0, 0, 0, 0, 200, 200], 0));
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_error_about_the_scope_is_shared_and_only_for_a_while() {
        let (mut bursts, locked) = (Bursts::default(), Err(reply(409, "ScopeLocked")));
        assert_eq!(burst(&mut bursts, 100, QUICK, locked).await, (vec![0; 4], 100));
        sleep(LULL).await;
        assert_eq!(burst(&mut bursts, 1, QUICK, Ok(())).await, (vec![], 1));
        sleep(REFUSAL_HOLDS).await;
        let (sent, _) = burst(&mut bursts, 100, QUICK, Err(reply(400, "DnsRecordInUse"))).await;
        assert_eq!(sent.len(), 100);
    }
}
