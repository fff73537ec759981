//! Histories that differ from a given one in a few steps. A fault has neighbours of its own kind, and
//! these find them far sooner than new histories do.

use fastrand::Rng;
use sim::Fault;

use super::{History, Setting, Step, any_fault, any_mishap, any_pause, any_step, denser};
use crate::ask::Ask;

impl History {
    #[must_use]
    pub(crate) fn varied(mut self, variation: u64) -> Self {
        let random = &mut Rng::with_seed(variation);
        // The volumes' steps cost much time, and seldom meet a Service's.
        if random.u8(..8) > 0 {
            while let Some(at) = self.steps.iter().position(|(step, _)| step.is_about_a_volume()) {
                self.remove_step(at);
            }
        }
        (0..random.usize(2..=8)).for_each(|_| self.vary_once(random));
        self.keep_private_links_off_address_pools();
        self
    }

    fn vary_once(&mut self, random: &mut Rng) {
        let (at, last) = (random.usize(..self.steps.len()), self.steps.len() - 1);
        let setting = &mut self.setting;
        match random.u8(..20) {
            0..4 => self.steps[at].1 = any_pause(random),
            4..6 if last > 0 => self.remove_step(at),
            6..8 => {
                let (step, next) = (self.steps[at].0.clone(), last.min(at + 1));
                self.steps[at].0 = std::mem::replace(&mut self.steps[next].0, step);
            }
            8..12 => {
                let step = denser(any_step(random, setting), random, setting);
                let pause = &mut self.steps[at].1;
                let rest = pause.mul_f64(random.f64());
                *pause -= rest;
                self.steps.insert(at + 1, (step, rest));
            }
            12 => match random.u8(..3) {
                0 => setting.supersedes ^= true,
                1 => setting.members_move_etag ^= true,
                _ => setting.pools_by_address ^= !setting.has_several_balancers,
            },
            _ => vary_step(&mut self.steps[at].0, random, setting),
        }
    }
}

fn vary_step(step: &mut Step, random: &mut Rng, setting: &Setting) {
    match step {
        Step::Apply(_, ask) => {
            let Ask { access, is_udp, floats, is_local, is_bad, .. } = *ask;
            let other = Ask::any(random, setting);
            *ask = match random.u8(..6) {
                // The place decides which values the remaining fields may have.
                0 | 1 => Ask { access, is_udp, floats, is_local, is_bad, ..other },
                2 => Ask { access: other.access, ..*ask },
                3 => Ask { floats: !floats, ..*ask },
                4 => Ask { is_bad: !is_bad, ..*ask },
                _ => Ask { is_udp: other.is_udp, is_local: other.is_local, ..*ask },
            };
        }
        Step::Fault(fault) => {
            let other = any_fault(random);
            *fault = match random.bool() {
                true => Fault { effect: other.effect, ..fault.clone() },
                false => Fault { effect: fault.effect.clone(), ..other },
            };
        }
        Step::Ledger(mishap) => *mishap = any_mishap(random),
        _ => *step = denser(any_step(random, setting), random, setting),
    }
}
