//! When a load balancer takes a member for healthy.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    /// A connection, or for HTTP a 200.
    Good,
    /// A reset, or any other status.
    Bad,
    /// No reply in time.
    Silence,
}

/// A new member is down until its first good reply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Health {
    pub is_up: bool,
    silences: u64,
}

impl Health {
    /// By Azure's documentation a bad reply counts at once, and the threshold applies to silence.
    #[must_use]
    pub fn after(self, reply: Reply, threshold: u64) -> Self {
        match reply {
            Reply::Silence if self.is_up && self.silences + 1 < threshold => {
                Self { is_up: true, silences: self.silences + 1 }
            }
            _ => Self { is_up: reply == Reply::Good, silences: 0 },
        }
    }

    /// Whether more replies like the last would change the verdict.
    pub fn is_in_doubt(self) -> bool {
        self.silences > 0
    }
}
