//! Manifests that have not been applied, read as `kubectl apply -f` would read them.

mod admit;
mod check;
mod limits;
mod parse;
#[cfg(test)]
mod tests;
mod tree;
mod weight;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Namespace, Service};
use kube::ResourceExt;
use reconcile::Labels;

pub(crate) use self::admit::protocol;
use self::limits::Tally;
pub use self::limits::{Limit, TooLarge};
use self::tree::{Fault, Tree};
use crate::preview::Remark;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// Every other group has a name, and may have any kind.
const OTHER_CORE_KINDS: [&str; 15] = [
    "Binding",
    "ComponentStatus",
    "ConfigMap",
    "Endpoints",
    "Event",
    "LimitRange",
    "Node",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "Pod",
    "PodTemplate",
    "ReplicationController",
    "ResourceQuota",
    "Secret",
    "ServiceAccount",
];

/// Whether an object of this kind needs no field but `apiVersion`, `kind` and a List's `items`.
fn is_passed_over(kind: &str) -> bool {
    !["Service", "Namespace"].contains(&kind)
}

/// The Services and Namespaces among some manifests. Other kinds are passed over.
#[derive(Debug)]
pub struct Manifests {
    default_namespace: String,
    /// By their position among the objects, each with where it was.
    services: BTreeMap<usize, (Service, String)>,
    /// The position of each Service, by `namespace/name`.
    positions: BTreeMap<String, usize>,
    namespaces: BTreeMap<String, Labels>,
    objects: usize,
    tally: Tally,
    pub warnings: Vec<Remark>,
}

impl Manifests {
    pub fn new(default_namespace: &str) -> Self {
        let (services, positions, namespaces, objects, tally, warnings) = Default::default();
        Self {
            default_namespace: default_namespace.into(),
            services,
            positions,
            namespaces,
            objects,
            tally,
            warnings,
        }
    }

    /// Each path is a file, a folder, or `-` for standard input.
    pub fn load(paths: &[PathBuf], recursive: bool, default_namespace: &str) -> Result<Self> {
        let mut manifests = Self::new(default_namespace);
        for path in paths {
            let before = manifests.objects;
            let name = if path == Path::new("-") {
                manifests.read("standard input", io::stdin().lock())?;
                "standard input".into()
            } else {
                manifests.read_path(path, recursive)?;
                path.display().to_string()
            };
            // Most likely the command before ours in a pipeline has failed.
            let hint =
                if path.is_dir() && !recursive { "; --recursive looks in its folders" } else { "" };
            ensure!(manifests.objects > before, "{name} holds no Kubernetes object{hint}");
        }
        Ok(manifests)
    }

    fn read_path(&mut self, path: &Path, recursive: bool) -> Result<()> {
        let unreadable = || format!("cannot read {}", path.display());
        if !path.is_dir() {
            return self
                .read(&path.display().to_string(), File::open(path).with_context(unreadable)?);
        }
        let mut paths = Vec::new();
        for entry in fs::read_dir(path).with_context(unreadable)? {
            self.tally.add(Limit::FolderEntries, 1).with_context(unreadable)?;
            paths.push(entry.with_context(unreadable)?.path());
        }
        paths.sort();
        for path in paths {
            let is_wanted = match path.is_dir() {
                true => recursive && !path.is_symlink(),
                false => {
                    path.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it == *known))
                }
            };
            if is_wanted {
                self.read_path(&path, recursive)?;
            }
        }
        Ok(())
    }

    /// Reads a stream of YAML or JSON documents.
    pub fn read(&mut self, file: &str, stream: impl Read) -> Result<()> {
        // The stream may never end, and one byte past the limit shows that it is too long.
        let (mut bytes, most) = (Vec::new(), self.tally.left(Limit::Bytes) as u64 + 1);
        stream.take(most).read_to_end(&mut bytes).with_context(|| format!("cannot read {file}"))?;
        parse::documents(bytes, &mut self.tally)
            .and_then(|all| all.iter().try_for_each(|tree| self.add(file, tree, None)))
            .map_err(|fault| fault.into_error(file))
    }

    /// The items of a typed list, such as a ServiceList, may leave out the type that is `implied`.
    fn add(
        &mut self,
        file: &str,
        object: &Tree,
        implied: Option<(&str, &str)>,
    ) -> Result<(), Fault> {
        let (version, kind) = match (object.text("apiVersion"), object.text("kind"), implied) {
            (Some(version), Some(kind), _) | (None, None, Some((version, kind))) => (version, kind),
            _ => {
                return Err(
                    object.fault("this is no Kubernetes object: it needs apiVersion and kind")
                );
            }
        };
        self.objects += 1;
        if kind == "List" && object.get("items").is_none() {
            return Ok(());
        }
        if let Some((item, items)) = kind.strip_suffix("List").zip(object.get("items")) {
            let implied = Some((version, item)).filter(|_| !item.is_empty());
            let items = items.items().ok_or_else(|| items.fault("items: expected a list"))?;
            return items.iter().try_for_each(|item| self.add(file, item, implied));
        }
        match (version, kind) {
            ("v1", "Service") => self.add_service(file, object)?,
            ("v1", "Namespace") => {
                self.count_planned(object)?;
                let (Namespace { metadata, .. }, _) = object.decode()?;
                self.namespaces
                    .extend(metadata.name.map(|it| (it, metadata.labels.unwrap_or_default())));
            }
            // Passed over, a Service with a slip here would count as checked.
            ("v1", _) if !OTHER_CORE_KINDS.contains(&kind) => {
                return Err(object.fault_at("kind", &format!("apiVersion v1 has no kind {kind:?}")));
            }
            _ if version != "v1" && !version.contains('/') => {
                return Err(object.fault_at(
                    "apiVersion",
                    &format!("{version:?} is neither v1 nor GROUP/VERSION"),
                ));
            }
            // Only a custom resource, such as Knative's, shares the name. Its group has a dot.
            (_, "Service") if !version.contains('.') => {
                return Err(
                    object.fault_at("apiVersion", &format!("a Service has v1, not {version:?}"))
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn count(&mut self, object: &Tree, counts: &[(Limit, usize)]) -> Result<(), Fault> {
        let counted = counts.iter().try_for_each(|(limit, count)| self.tally.add(*limit, *count));
        counted.map_err(|cause| object.too_large(cause))
    }

    /// An object that is planned is copied many times, so it costs far more than one that is passed over.
    fn count_planned(&mut self, object: &Tree) -> Result<(), Fault> {
        let (values, bytes) = object.size();
        self.count(object, &[(Limit::PlannedValues, values), (Limit::PlannedText, bytes)])
    }

    fn add_service(&mut self, file: &str, object: &Tree) -> Result<(), Fault> {
        self.count_planned(object)?;
        let (mut service, unknown_fields) = object.decode::<Service>()?;
        self.count(object, &weight::of(&service))?;
        check::service(&service, object)?;
        let mut warn = |fault: Fault| {
            self.warnings.push(Remark::new(fault.place(file), fault.cause.to_string()))
        };
        unknown_fields.into_iter().for_each(&mut warn);
        let namespace = service.namespace().filter(|name| !name.is_empty());
        service.metadata.namespace = namespace.or_else(|| Some(self.default_namespace.clone()));
        let key = admit::key(&service);
        let earlier = self.positions.insert(key.clone(), self.objects);
        if let Some((_, place)) = earlier.and_then(|position| self.services.remove(&position)) {
            warn(object.fault(format!("Service {key} replaces the one in {place}")));
        }
        self.services.insert(self.objects, (service, object.fault("").place(file)));
        Ok(())
    }
}
