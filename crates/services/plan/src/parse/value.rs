//! The types of annotation values. Each says how it is parsed and how it is described.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use azure::model::tag_value;
use azure::{Kind, Name, ResourceId};

pub trait Value: Sized {
    /// Completes "the value is not ...".
    fn describe() -> String;

    fn parse(text: &str) -> Option<Self>;

    /// The part of what was written that [`Value::parse`] is given.
    fn trimmed(text: &str) -> &str {
        text.trim()
    }

    /// Whether an empty value is as good as none.
    const EMPTY_IS_UNSET: bool = true;

    /// The most entries in a list of these. A security group takes 1,000 rules.
    const MOST_IN_A_LIST: usize = 1000;

    /// The limit that a list is over, found without parsing it.
    fn exceeded_limit(_text: &str) -> Option<usize> {
        None
    }
}

pub fn exceeded_limit<T: Value>(mut entries: impl Iterator) -> Option<usize> {
    entries.nth(T::MOST_IN_A_LIST).map(|_| T::MOST_IN_A_LIST)
}

macro_rules! standard_values {
    ($($type:ty: $description:literal,)*) => {$(
        impl Value for $type {
            fn describe() -> String {
                $description.into()
            }

            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }
        }
    )*};
}

standard_values! {
    String: "text",
    IpAddr: "an IP address",
    Ipv4Addr: "an IPv4 address",
    Ipv6Addr: "an IPv6 address",
}

impl Value for bool {
    fn describe() -> String {
        "`true` or `false`".into()
    }

    fn parse(text: &str) -> Option<Self> {
        text.to_ascii_lowercase().parse().ok()
    }
}

/// A whole number from `MIN` to `MAX`.
pub struct Within<const MIN: u32, const MAX: u32>(pub u32);

impl<const MIN: u32, const MAX: u32> Value for Within<MIN, MAX> {
    const EMPTY_IS_UNSET: bool = false;

    fn describe() -> String {
        format!("a whole number from {MIN} to {MAX}")
    }

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok().filter(|number| (MIN..=MAX).contains(number)).map(Self)
    }
}

/// The name of an Azure resource or resource group. It is safe as a segment of an ID.
impl Value for Name {
    fn describe() -> String {
        "an Azure name".into()
    }

    fn parse(text: &str) -> Option<Self> {
        let is_allowed = |c: char| c.is_alphanumeric() || "_.-()".contains(c);
        let is_valid = (1..=90).contains(&text.chars().count())
            && text.chars().all(is_allowed)
            && !text.ends_with('.');
        is_valid.then(|| text.into())
    }
}

pub struct PrefixId(pub ResourceId);

impl Value for PrefixId {
    fn describe() -> String {
        "the resource ID of a public IP prefix".into()
    }

    fn parse(text: &str) -> Option<Self> {
        let id: ResourceId = text.parse().ok()?;
        (id.is(Kind::PUBLIC_IP_PREFIX) && Name::parse(id.name()).is_some()).then_some(Self(id))
    }
}

/// A DNS label, or none to clear it.
pub struct DnsLabel(pub Option<Name>);

impl Value for DnsLabel {
    const EMPTY_IS_UNSET: bool = false;

    fn describe() -> String {
        "a DNS label (up to 63 letters, digits and hyphens), or empty".into()
    }

    fn parse(text: &str) -> Option<Self> {
        let is_valid =
            text.len() <= 63 && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        is_valid.then(|| Self(Some(Name::from(text)).filter(|label| !label.is_empty())))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeProtocol {
    Tcp,
    Http,
    Https,
}

impl Value for ProbeProtocol {
    const EMPTY_IS_UNSET: bool = false;

    fn describe() -> String {
        "`tcp`, `http` or `https`".into()
    }

    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "tcp" => Some(Self::Tcp),
            "http" => Some(Self::Http),
            "https" => Some(Self::Https),
            _ => None,
        }
    }
}

/// Values separated by commas or by spaces.
pub struct Many<T, const SEPARATOR: char>(pub Vec<T>);

pub type Commas<T> = Many<T, ','>;
pub type Spaces<T> = Many<T, ' '>;

impl<T, const SEPARATOR: char> Many<T, SEPARATOR> {
    fn entries(text: &str) -> impl Iterator<Item = &str> {
        let separates = |c: char| c == ',' || (SEPARATOR == ' ' && c.is_whitespace());
        text.split(separates).map(str::trim).filter(|entry| !entry.is_empty())
    }
}

impl<T: Value, const SEPARATOR: char> Value for Many<T, SEPARATOR> {
    fn describe() -> String {
        let separator = if SEPARATOR == ',' { "comma" } else { "space" };
        format!("a {separator}-separated list, each entry {}", T::describe())
    }

    fn parse(text: &str) -> Option<Self> {
        Self::entries(text).map(T::parse).collect::<Option<_>>().map(Self)
    }

    fn exceeded_limit(text: &str) -> Option<usize> {
        exceeded_limit::<T>(Self::entries(text))
    }
}

/// A comma-separated list whose bad entries do not spoil the good ones.
pub struct Sifted<T> {
    pub valid: Vec<T>,
    pub invalid: Vec<String>,
}

impl<T: Value> Sifted<T> {
    pub fn of<'a>(entries: impl IntoIterator<Item = &'a str>) -> Self {
        let mut sifted = Self { valid: Vec::new(), invalid: Vec::new() };
        for entry in entries {
            match T::parse(T::trimmed(entry)) {
                Some(value) => sifted.valid.push(value),
                None => sifted.invalid.push(entry.trim().to_owned()),
            }
        }
        sifted
    }
}

impl<T: Value> Value for Sifted<T> {
    const EMPTY_IS_UNSET: bool = false;

    fn trimmed(text: &str) -> &str {
        T::trimmed(text)
    }

    fn describe() -> String {
        Commas::<T>::describe()
    }

    fn parse(text: &str) -> Option<Self> {
        Some(Self::of(text.split(',')))
    }

    fn exceeded_limit(text: &str) -> Option<usize> {
        exceeded_limit::<T>(text.split(','))
    }
}

impl Value for ipnet::IpNet {
    /// A security group takes 4,000 sources, but neighbouring ranges count as one.
    const MOST_IN_A_LIST: usize = 10_000;

    fn describe() -> String {
        "an address or a CIDR without host bits, such as 203.0.113.0/24".into()
    }

    fn parse(text: &str) -> Option<Self> {
        // The standard library refuses leading zeros, which some tools read as octal.
        let Some((address, _)) = text.split_once('/') else {
            return text.parse::<IpAddr>().ok().map(Self::from);
        };
        address.parse::<IpAddr>().ok()?;
        text.parse::<Self>().ok().filter(|range| range.trunc() == *range)
    }
}

pub struct ServiceTag(pub String);

impl Value for ServiceTag {
    fn describe() -> String {
        "a service tag, such as AzureFrontDoor.Backend".into()
    }

    fn parse(text: &str) -> Option<Self> {
        let is_valid = !text.is_empty()
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/*".contains(c));
        is_valid.then(|| Self(text.to_owned()))
    }
}

pub struct Pair(pub String, pub String);

impl Value for Pair {
    fn describe() -> String {
        "`key=value`".into()
    }

    /// The spaces at the end may belong to the value.
    fn trimmed(text: &str) -> &str {
        text.trim_start()
    }

    fn parse(text: &str) -> Option<Self> {
        let (key, value) =
            text.split_once('=').filter(|(key, value)| !key.is_empty() && !value.contains('='))?;
        Some(Self(key.trim().to_owned(), tag_value(value).to_owned()))
    }
}
