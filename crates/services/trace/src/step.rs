//! What a trace finds.

use std::fmt;

use azure::ResourceId;
use serde::Serialize;

use crate::clients::Clients;
use crate::security::Considered;

/// From best to worst. The last two are only ever said of a whole Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Closed because the Service asks for that.
    Off,
    Open,
    Unknown,
    /// Closed to some of the sources, or on some of the members.
    Partial,
    Broken,
    Pending,
    /// Not Lazuli's to serve.
    Foreign,
}

#[derive(Clone, Debug, Serialize)]
pub struct Path {
    pub port: u16,
    pub protocol: String,
    pub family: &'static str,
    pub verdict: Verdict,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Address,
    Frontend,
    Rule,
    Pool,
    Probe,
    Security,
    Node,
    Endpoints,
    Hop,
}

#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub stage: Stage,
    pub verdict: Verdict,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Considered>,
    #[serde(skip)]
    pub cause: Option<Cause>,
}

/// What is certain to stop packets at a step.
#[derive(Clone, Debug)]
pub enum Cause {
    /// A security rule denies all of these clients.
    Denied { rule: Considered, clients: Clients, is_everywhere: bool },
    /// The Service restricts its sources, and Lazuli can read none of them.
    NoValidSource,
    /// `None` if the rule has no pool at all.
    EmptyPool(Option<ResourceId>),
    /// A security rule denies the probe on every member.
    ProbeDenied { rule: Considered, port: u16 },
}

impl Verdict {
    /// 1 is for an error, and 2 for a wrong command line.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Open => 0,
            Self::Broken | Self::Off => 3,
            Self::Pending => 4,
            Self::Partial => 5,
            Self::Unknown => 6,
            Self::Foreign => 7,
        }
    }
}

impl Step {
    pub fn remedy(&mut self, remedy: &str) -> &mut Self {
        self.remedy = Some(remedy.into());
        self
    }
}

impl Stage {
    pub fn word(self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::Frontend => "frontend",
            Self::Rule => "rule",
            Self::Pool => "pool",
            Self::Probe => "probe",
            Self::Security => "security",
            Self::Node => "node",
            Self::Endpoints => "endpoints",
            Self::Hop => "hop",
        }
    }

    pub fn place(self) -> String {
        match self {
            Self::Security => "the security group".into(),
            Self::Hop => "the hop between Nodes".into(),
            _ => format!("the {}", self.word()),
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} over {}", self.port, self.protocol, self.family)
    }
}
