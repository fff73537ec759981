//! Ends a simulated plan that takes too much CPU or memory.
//!
//! The limits on manifests refuse each kind of excess at once. But what a plan costs also depends on how the Services
//! combine, on `azure.json` and on the machine, and the planner cannot be interrupted.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, io, process};

use inspect::terminal;

/// These leave room below the promised 20 s and 2 GiB, for the time between two looks and for the output.
const MOST_CPU_SECONDS: u64 = 18;
const MOST_MIB: u64 = 1536;
const PERIOD: Duration = Duration::from_millis(50);
/// `USER_HZ`, which is the same on amd64 and arm64.
const TICKS_PER_SECOND: u64 = 100;

/// It holds until it is dropped.
pub struct Ceiling(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Ceiling {
    /// Without Linux's `/proc`, nothing is enforced.
    pub fn enforce(exit_code: u8) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let read = |path| fs::read_to_string(path).unwrap_or_default();
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                if let Some(excess) = excess(&read("/proc/self/stat"), &read("/proc/self/status")) {
                    terminal::note(format_args!(
                        "error: the manifests are too large: planning them takes more than {excess}"
                    ));
                    process::exit(exit_code.into());
                }
            }
        };
        Ok(Self(Some((stop, thread::Builder::new().spawn(watch)?))))
    }
}

impl Drop for Ceiling {
    fn drop(&mut self) {
        if let Some((stop, watch)) = self.0.take() {
            drop(stop);
            watch.join().ok();
        }
    }
}

/// The limit that the process has passed, going by the texts of its `stat` and `status`.
fn excess(stat: &str, status: &str) -> Option<String> {
    let number = |text: &str| text.parse::<u64>().ok();
    // The program's name can hold spaces. The user and system time are the 12th and 13th field after it.
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks: u64 = fields.skip(11).take(2).filter_map(number).sum();
    let mut resident = status.split_whitespace().skip_while(|word| *word != "VmRSS:");
    let kib = resident.nth(1).and_then(number).unwrap_or_default();
    if ticks > MOST_CPU_SECONDS * TICKS_PER_SECOND {
        return Some(format!("{MOST_CPU_SECONDS} s of CPU"));
    }
    (kib > MOST_MIB * 1024).then(|| format!("{MOST_MIB} MiB of memory"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_and_system_time_count_together_and_memory_counts_if_it_is_resident() {
        let found = |user: u64, system: u64, mib: u64| {
            let stat =
                format!("7 (a (b) c) R 1 7 7 0 -1 4194304 9999 0 0 0 {user} {system} 9999 0");
            excess(&stat, &format!("VmSize:\t 9999999 kB\nVmRSS:\t {} kB\n", mib * 1024))
        };
        assert_eq!(found(1000, 800, 1536), None);
        assert_eq!(found(1000, 801, 1).unwrap(), "18 s of CPU");
        assert_eq!(found(0, 0, 1537).unwrap(), "1536 MiB of memory");
        assert_eq!(excess("", ""), None);
    }
}
