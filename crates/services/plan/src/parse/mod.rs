//! Parse: a Service and its last applied settings become a [`DesiredService`] each.
//!
//! It runs once for each version of a Service, when the watch delivers it.

mod access;
pub mod annotation;
mod applied;
mod condition;
mod desired;
mod listener;
mod misspelling;
mod port;
mod private_link;
mod reader;
mod review;
mod service;
mod value;

pub use self::access::{Access, PROBES, Sources};
pub use self::applied::{Applied, Revision};
pub use self::condition::Condition;
pub use self::desired::{AddressSource, DesiredService, Mode};
pub use self::listener::{Listener, ProbeName};
pub use self::port::{Port, Ports, Protocol};
pub use self::private_link::DesiredPrivateLink;
pub use self::review::{Review, review};
pub use self::service::{FINALIZER, Pin, Service};
