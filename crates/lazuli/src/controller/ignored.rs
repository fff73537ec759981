//! Upstream's flags that mean nothing here. They are accepted so that a manifest needs no change.

use std::marker::PhantomData;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, Error, FromArgMatches};

pub struct Group {
    pub reason: &'static str,
    pub switches: &'static [&'static str],
    pub with_value: &'static [&'static str],
}

/// Such flags of one upstream program.
pub trait Table {
    const GROUPS: &[Group];
}

#[derive(Debug)]
pub struct ControllerTable;

impl Table for ControllerTable {
    const GROUPS: &[Group] = GROUPS;
}

const GROUPS: &[Group] = &[
    Group {
        reason: "there is no Go profiler",
        switches: &["profiling", "contention-profiling"],
        with_value: &[],
    },
    Group {
        reason: "all Services are planned together",
        switches: &[],
        with_value: &["concurrent-service-syncs"],
    },
    Group {
        reason: "the controllers start together",
        switches: &[],
        with_value: &["controller-start-interval"],
    },
    Group { reason: "watches are not replayed", switches: &[], with_value: &["min-resync-period"] },
    Group { reason: "there are no feature gates", switches: &[], with_value: &["feature-gates"] },
    Group {
        reason: "requests are sent as JSON",
        switches: &[],
        with_value: &["kube-api-content-type"],
    },
    Group {
        reason: "use --node-cidr-mask-size-ipv4 and --node-cidr-mask-size-ipv6",
        switches: &[],
        with_value: &["node-cidr-mask-size"],
    },
    Group {
        reason: "upstream ignores it too",
        switches: &["allow-untagged-cloud", "enable-leader-migration"],
        with_value: &[
            "node-sync-period",
            "external-cloud-volume-plugin",
            "leader-migration-config",
        ],
    },
    Group {
        reason: "only HTTP/1.1 is served",
        switches: &["disable-http2-serving"],
        with_value: &["http2-max-streams-per-connection"],
    },
    Group {
        reason: "SO_REUSEADDR is always set",
        switches: &["permit-address-sharing"],
        with_value: &[],
    },
    Group {
        reason: "only forward-secret AEAD suites are offered, and the set is fixed",
        switches: &[],
        with_value: &["tls-cipher-suites", "tls-curve-preferences"],
    },
    Group {
        reason: "one certificate serves every name",
        switches: &[],
        with_value: &["tls-sni-cert-key"],
    },
    Group {
        reason: "reviews go to the cluster of --kubeconfig",
        switches: &[],
        with_value: &["authentication-kubeconfig", "authorization-kubeconfig"],
    },
    Group {
        reason: "reviews are not cached",
        switches: &[],
        with_value: &[
            "authentication-token-webhook-cache-ttl",
            "authorization-webhook-cache-authorized-ttl",
            "authorization-webhook-cache-unauthorized-ttl",
        ],
    },
    Group {
        reason: "only bearer tokens authenticate a caller",
        switches: &["authentication-skip-lookup", "authentication-tolerate-lookup-failure"],
        with_value: &[
            "client-ca-file",
            "requestheader-allowed-names",
            "requestheader-client-ca-file",
            "requestheader-extra-headers-prefix",
            "requestheader-group-headers",
            "requestheader-uid-headers",
            "requestheader-username-headers",
        ],
    },
    Group { reason: "logs are not buffered", switches: &[], with_value: &["log-flush-frequency"] },
    Group { reason: "--v sets the verbosity of all logs", switches: &[], with_value: &["vmodule"] },
];

/// The ones that were given, each with the reason why it has no effect.
#[derive(Debug)]
pub struct Ignored<T = ControllerTable>(pub Vec<(&'static str, &'static str)>, PhantomData<T>);

impl<T: Table> Args for Ignored<T> {
    fn augment_args(command: Command) -> Command {
        let flag =
            |name: &&'static str, action| Arg::new(name).long(name).action(action).hide(true);
        T::GROUPS.iter().fold(command, |command, group| {
            command
                .args(group.switches.iter().map(|name| flag(name, ArgAction::SetTrue)))
                .args(group.with_value.iter().map(|name| flag(name, ArgAction::Set)))
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Table> FromArgMatches for Ignored<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let all = T::GROUPS.iter().flat_map(|group| {
            group.switches.iter().chain(group.with_value).map(|name| (*name, group.reason))
        });
        Ok(Self(
            all.filter(|(name, _)| matches.value_source(name) == Some(ValueSource::CommandLine))
                .collect(),
            PhantomData,
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
