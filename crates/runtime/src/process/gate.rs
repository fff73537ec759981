use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};
use tokio::time::Instant;

/// Whether this process may write now.
///
/// It closes by the clock alone, so neither a hung renewal nor a paused process can keep it open.
#[derive(Clone)]
pub struct Gate {
    state: Arc<Mutex<State>>,
    /// Each write shares it from its sending until its reply.
    passage: Arc<RwLock<()>>,
}

pub type Pass = OwnedRwLockReadGuard<()>;

#[derive(Clone, Copy)]
enum State {
    Closed,
    OpenUntil(Instant),
    AlwaysOpen,
}

impl Gate {
    pub fn closed() -> Self {
        Self { state: Arc::new(Mutex::new(State::Closed)), passage: Arc::default() }
    }

    /// The gate of a process that takes part in no election.
    pub fn always_open() -> Self {
        Self { state: Arc::new(Mutex::new(State::AlwaysOpen)), passage: Arc::default() }
    }

    pub fn is_open(&self) -> bool {
        match *self.state.lock().unwrap_or_else(PoisonError::into_inner) {
            _ if self.pass().is_none() => false,
            State::Closed => false,
            State::OpenUntil(deadline) => Instant::now() < deadline,
            State::AlwaysOpen => true,
        }
    }

    /// To be held while a write is under way. `None` once the gate is being shut.
    pub fn pass(&self) -> Option<Pass> {
        self.passage.clone().try_read_owned().ok()
    }

    /// Admits no further write, whatever renewal may come, and waits for those under way. It stays shut while the result lives.
    pub async fn shut(&self) -> OwnedRwLockWriteGuard<()> {
        self.passage.clone().write_owned().await
    }

    pub fn open_until(&self, deadline: Instant) {
        self.set(State::OpenUntil(deadline));
    }

    pub fn close(&self) {
        self.set(State::Closed);
    }

    fn set(&self, state: State) {
        *self.state.lock().unwrap_or_else(PoisonError::into_inner) = state;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_closes_at_the_deadline_with_nobody_closing_it() {
        let gate = Gate::closed();
        assert!(!gate.is_open());
        gate.open_until(Instant::now() + Duration::from_secs(10));
        tokio::time::advance(Duration::from_millis(9999)).await;
        assert!(gate.is_open());
        tokio::time::advance(Duration::from_millis(1)).await;
        assert!(!gate.is_open());
    }
}
