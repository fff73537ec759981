//! The parameters of a StorageClass and of a VolumeAttributesClass.

use std::time::Duration;

use azure::model::{Disk, Tags};
use azure::{Config, Name, ResourceGroup, ResourceId};
use serde_json::{Value, json};

use super::parameters::{Parameters, Reader};
use super::{CREATED_BY, Result};

pub(super) const PV_TAG: &str = "kubernetes.io-created-for-pv-name";
pub(super) const WRITE_ACCELERATOR: &str = "writeacceleratorenabled";
const SKU_KEYS: [&str; 2] = ["skuName", "storageAccountType"];
const IOPS: &str = "DiskIOPSReadWrite";
const MBPS: &str = "DiskMBpsReadWrite";
const CACHING: &str = "cachingMode";
const DEVICE_SETTING: &str = "device-setting/";
/// What the provisioner tells of a claim: its key, its tag, and its placeholder.
const CLAIM: [(&str, &str, &str); 3] = [
    ("csi.storage.k8s.io/pv/name", PV_TAG, "${pv.metadata.name}"),
    ("csi.storage.k8s.io/pvc/name", "kubernetes.io-created-for-pvc-name", "${pvc.metadata.name}"),
    (
        "csi.storage.k8s.io/pvc/namespace",
        "kubernetes.io-created-for-pvc-namespace",
        "${pvc.metadata.namespace}",
    ),
];

/// A disk's SKU, as Azure spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sku<'a>(pub &'a str);

impl Sku<'_> {
    pub(super) const PREMIUM_V2: Sku<'static> = Sku("PremiumV2_LRS");
    pub(super) const ULTRA: Sku<'static> = Sku("UltraSSD_LRS");
    /// Azure Stack Hub has the first two.
    const ALL: [&'static str; 7] = [
        "Standard_LRS",
        "Premium_LRS",
        "StandardSSD_LRS",
        "StandardSSD_ZRS",
        "Premium_ZRS",
        Self::PREMIUM_V2.0,
        Self::ULTRA.0,
    ];

    /// Whether its speed is set apart from its size.
    pub fn is_tunable(self) -> bool {
        self == Self::PREMIUM_V2 || self == Self::ULTRA
    }

    pub fn is_zone_redundant(self) -> bool {
        self.0.ends_with("_ZRS")
    }
}

/// What a volume's context says about attaching it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caching {
    pub mode: Option<&'static str>,
    /// `attachDiskInitialDelay`.
    pub delay: Duration,
}

impl Caching {
    pub fn of(context: &Parameters) -> Result<Self> {
        Self::read(&mut Reader::new(context))
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        let delay = reader.number("attachDiskInitialDelay", 0..=u32::MAX)?.unwrap_or(0);
        Ok(Self {
            mode: reader.choice(CACHING, &["None", "ReadOnly", "ReadWrite"])?,
            delay: Duration::from_millis(delay.into()),
        })
    }
}

/// The parameters that can change after a disk is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modification {
    pub sku: Option<Sku<'static>>,
    pub(super) iops: Option<u32>,
    pub(super) mbps: Option<u32>,
}

impl Modification {
    /// A class's other keys are checked and have no effect.
    pub fn parse(parameters: &Parameters, config: &Config) -> Result<Self> {
        Class::read(&mut Reader::new(parameters), config).map(|class| class.speed)
    }

    fn read(reader: &mut Reader, config: &Config) -> Result<Self> {
        let offered = &Sku::ALL[..if config.azure_stack { 2 } else { Sku::ALL.len() }];
        let [own, alias] = SKU_KEYS;
        let sku = match (reader.choice(own, offered)?, reader.choice(alias, offered)?) {
            (Some(one), Some(other)) if one != other => {
                return Err(reader.refuse(alias, format!("contradicts {own}")));
            }
            (one, other) => one.or(other).map(Sku),
        };
        let (iops, mbps) = (reader.number(IOPS, 1..=u32::MAX)?, reader.number(MBPS, 1..=u32::MAX)?);
        Ok(Self { sku, iops, mbps })
    }

    /// The PATCH that brings `disk` there, if it needs one.
    pub fn patch(&self, parameters: &Parameters, disk: &Disk) -> Result<Option<Value>> {
        let current = Sku(disk.sku_name());
        self.check(&Reader::new(parameters), self.sku.unwrap_or(current))?;
        let mut patch = json!({});
        if let Some(sku) = self.sku.filter(|sku| *sku != current) {
            patch["sku"] = json!({"name": sku.0});
        }
        for (field, wanted, actual) in [
            ("diskIOPSReadWrite", self.iops, disk.properties.iops),
            ("diskMBpsReadWrite", self.mbps, disk.properties.mbps),
        ] {
            if let Some(wanted) = wanted.filter(|wanted| Some(u64::from(*wanted)) != actual) {
                patch["properties"][field] = wanted.into();
            }
        }
        Ok(Some(patch).filter(|patch| *patch != json!({})))
    }

    fn check(&self, reader: &Reader, sku: Sku) -> Result<()> {
        only_if_tunable(reader, IOPS, self.iops, sku)?;
        only_if_tunable(reader, MBPS, self.mbps, sku)
    }
}

fn only_if_tunable(reader: &Reader, key: &str, value: Option<u32>, sku: Sku) -> Result<()> {
    if value.is_some() && !sku.is_tunable() {
        return Err(
            reader.refuse(key, format!("is for UltraSSD_LRS and PremiumV2_LRS, not {}", sku.0))
        );
    }
    Ok(())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Class {
    pub sku: Sku<'static>,
    pub shares: u32,
    pub(super) speed: Modification,
    pub(super) caching: Caching,
    pub(super) location: Option<Name>,
    pub(super) group: ResourceGroup,
    pub(super) disk_name: Option<String>,
    pub(super) tags: Tags,
    pub(super) sector_size: Option<u32>,
    pub(super) encryption: Option<(ResourceId, &'static str)>,
    pub(super) network_access_policy: &'static str,
    pub(super) public_network_access: &'static str,
    pub(super) disk_access: Option<ResourceId>,
    pub(super) bursting: bool,
    pub(super) performance_plus: Option<bool>,
    /// The parameters as a node gets them.
    pub(super) context: Parameters,
}

impl Class {
    /// `mutable` overrides `parameters`, whatever the case or the alias of a key.
    pub fn parse(parameters: &Parameters, mutable: &Parameters, config: &Config) -> Result<Self> {
        let meaning = |key: &str| match Name::from(key) {
            alias if alias == SKU_KEYS[1] => SKU_KEYS[0].into(),
            key => key,
        };
        let mut context = parameters.clone();
        context.retain(|key, _| !mutable.keys().any(|other| meaning(other) == meaning(key)));
        context.extend(mutable.clone());

        let mut reader = Reader::new(&context);
        let class = Self::read(&mut reader, config)?;
        class.speed.check(&reader, class.sku)?;
        only_if_tunable(&reader, "LogicalSectorSize", class.sector_size, class.sku)?;
        if class.sku == Sku::PREMIUM_V2 {
            if class.caching.mode.is_some_and(|mode| mode != "None") {
                return Err(reader.refuse(CACHING, "PremiumV2_LRS takes only None"));
            }
            let spelled = context.keys().find(|key| key.eq_ignore_ascii_case(CACHING));
            context.insert(spelled.cloned().unwrap_or(CACHING.to_lowercase()), "None".into());
        }
        if context.keys().any(|key| key.eq_ignore_ascii_case("kind")) {
            context.insert("kind".into(), "Managed".into());
        }
        Ok(Self { context, ..class })
    }

    /// Checks each value, and whatever does not depend on the SKU.
    fn read(reader: &mut Reader, config: &Config) -> Result<Self> {
        let speed = Modification::read(reader, config)?;
        let usual = if config.azure_stack { "Standard_LRS" } else { "StandardSSD_LRS" };

        let mut tags = Tags::from([(CREATED_BY.0.into(), CREATED_BY.1.into())]);
        let mut placeholders = Vec::new();
        for (key, tag, placeholder) in CLAIM {
            if let Some(value) = reader.text(key)? {
                tags.insert(tag.into(), value.into());
                placeholders.push((placeholder, value));
            }
        }
        let expand = |text: &str| {
            placeholders.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to))
        };
        if reader.is_true("writeAcceleratorEnabled")? {
            tags.insert(WRITE_ACCELERATOR.into(), "true".into());
        }

        let shares = reader.number("maxShares", 1..=u32::MAX)?.unwrap_or(1);
        if shares > 1 && config.azure_stack {
            return Err(reader.refuse("maxShares", "Azure Stack Hub has no shared disks"));
        }
        let group = reader.group(config, &config.group.name)?;
        if group.subscription != config.group.subscription
            && reader.text("resourceGroup")?.is_none()
        {
            return Err(reader.refuse("subscriptionID", "another subscription needs resourceGroup"));
        }
        let (policy, mut disk_access) =
            (reader.network_access_policy()?, resource_id(reader, "diskAccessID")?);
        // Without a policy nothing may export the disk, and Azure Stack Hub is sent neither.
        let is_private = policy == Some("AllowPrivate");
        if policy.is_some() && !config.azure_stack && disk_access.is_some() != is_private {
            let cause = "goes with networkAccessPolicy AllowPrivate, and with no other";
            return Err(reader.refuse("diskAccessID", cause));
        }
        disk_access.take_if(|_| !is_private);
        let network_access_policy = policy.unwrap_or("DenyAll");
        let sector_size = reader.choice("LogicalSectorSize", &["512", "4096", "0"])?;
        let switches = ["true", "t", "1", "false", "f", "0"];
        let performance_plus = reader.choice_in_any_case("enablePerformancePlus", &switches)?;

        let class = Self {
            sku: speed.sku.unwrap_or(Sku(usual)),
            shares,
            speed,
            caching: Caching::read(reader)?,
            location: reader.location()?,
            group,
            disk_name: reader.text("diskName")?.map(expand),
            tags: reader.tags(tags, expand)?,
            sector_size: sector_size.and_then(|size| size.parse().ok()).filter(|size| *size > 0),
            encryption: encryption(reader)?,
            network_access_policy,
            public_network_access: reader.public_network_access()?.unwrap_or("Disabled"),
            disk_access,
            bursting: reader.is_true("enableBursting")?,
            performance_plus: performance_plus.map(|word| switches[..3].contains(&word)),
            context: Parameters::new(),
        };
        check_for_node(reader)?;
        for without_effect in ["kind", "zoned", "enableAsyncAttach", "userAgent"] {
            reader.text(without_effect)?;
        }
        reader.finish().map(|()| class)
    }
}

fn resource_id(reader: &mut Reader, key: &str) -> Result<Option<ResourceId>> {
    reader
        .text(key)?
        .map(|text| text.parse().map_err(|error| reader.refuse(key, error)))
        .transpose()
}

fn encryption(reader: &mut Reader) -> Result<Option<(ResourceId, &'static str)>> {
    const KEY: &str = "diskEncryptionType";
    const TYPES: [&str; 3] = [
        "EncryptionAtRestWithCustomerKey",
        "EncryptionAtRestWithPlatformAndCustomerKeys",
        "EncryptionAtRestWithPlatformKey",
    ];
    match (resource_id(reader, "diskEncryptionSetID")?, reader.choice(KEY, &TYPES)?) {
        (None, Some(_)) => Err(reader.refuse(KEY, "needs diskEncryptionSetID")),
        (set, kind) => Ok(set.map(|set| (set, kind.unwrap_or(TYPES[0])))),
    }
}

/// A node would refuse these only after the disk is made and attached.
fn check_for_node(reader: &mut Reader) -> Result<()> {
    reader.choice_in_any_case("fsType", &["ext4", "ext3", "ext2", "xfs", "btrfs", "ntfs"])?;
    let settings = reader.family(DEVICE_SETTING);
    if let Some(path) =
        settings.iter().find(|path| path.split('/').any(|it| matches!(it, "" | "..")))
    {
        let cause = "does not name a file below the device";
        return Err(reader.refuse(&format!("{DEVICE_SETTING}{path}"), cause));
    }
    let profile = reader.choice_in_any_case("perfProfile", &["none", "basic", "advanced"])?;
    if profile == Some("advanced") && settings.is_empty() {
        return Err(reader.refuse("perfProfile", "advanced needs a device-setting/ parameter"));
    }
    Ok(())
}
