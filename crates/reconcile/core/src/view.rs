//! A planner's window on Azure.

use azure::model::{State, Vm};
use azure::{Config, Listing, Model, Name, Resource, ResourceGroup, ResourceId, Scope, Unreadable};
use foldhash::HashMap;

use crate::observed::{FreshRead, Observed, Reads};
use crate::problem::{Blocked, Step, refuse, wait};

/// Answers questions from [`Observed`], and collects the [`Reads`] that the answers rest on.
pub struct View<'a> {
    pub observed: &'a Observed,
    pub config: &'a Config,
    reads: Reads,
    unreadable: Vec<(&'a Scope, &'a Unreadable)>,
    /// The VMs by name and host name, for each group in which one was looked for.
    pub(crate) vms_by_name: HashMap<ResourceGroup, HashMap<&'a Name, Vec<&'a Vm>>>,
}

fn readable<T: Model>(resource: &Resource) -> Step<Option<&T>> {
    resource.unreadable().map_or_else(|| Ok(T::within(resource)), |it| refuse(it.to_string()))
}

impl<'a> View<'a> {
    pub fn new(observed: &'a Observed, config: &'a Config) -> Self {
        let lists = observed.listings.iter();
        let items = lists.flat_map(|(scope, all)| all.values().map(move |it| (scope, it)));
        let unreadable = items.filter_map(|(scope, it)| Some((scope, it.unreadable()?))).collect();
        let (reads, vms_by_name) = Default::default();
        Self { observed, config, reads, unreadable, vms_by_name }
    }

    pub fn into_reads(self) -> Reads {
        self.reads
    }

    /// Asks for a scope ahead of its use, so that the reads run side by side.
    pub fn want(&mut self, scope: &Scope) {
        if !self.reads.scopes.contains(scope) {
            self.reads.scopes.insert(scope.clone());
        }
    }

    /// Passes once the scope has been read.
    pub fn read(&mut self, scope: &Scope) -> Step<()> {
        self.listing(scope).map(drop)
    }

    /// Also passes if Azure refuses the read.
    pub fn read_unless_denied(&mut self, scope: &Scope) -> Step<()> {
        self.read(scope).or_else(|it| if self.is_denied(scope) { Ok(()) } else { Err(it) })
    }

    /// The readable resources. Ask [`View::rule_out`] before concluding that one is absent.
    pub fn list<T: Model + 'a>(
        &mut self,
        scope: &Scope,
    ) -> Step<impl Iterator<Item = &'a T> + use<'a, T>> {
        Ok(self.listing(scope)?.values().filter_map(T::within))
    }

    pub fn get<T: Model>(&mut self, scope: &Scope, id: &ResourceId) -> Step<Option<&'a T>> {
        self.listing(scope)?.get(id).map_or(Ok(None), readable)
    }

    /// The resources in every list of a kind that has been read, whoever asked for it.
    pub fn all<T: Model + 'a>(
        &self,
        is_listed_in: fn(&Scope) -> bool,
    ) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let lists = self.observed.listings.iter().filter(move |(scope, _)| is_listed_in(scope));
        lists.flat_map(|(_, listing)| listing.values().filter_map(T::within))
    }

    /// The items of all lists read so far that exist and cannot be read.
    pub fn unreadable(&self) -> &[(&'a Scope, &'a Unreadable)] {
        &self.unreadable
    }

    /// Passes unless an unreadable item `may_matter`.
    pub fn rule_out(&mut self, may_matter: impl Fn(&Scope, &Unreadable) -> bool) -> Step<()> {
        let found = self.unreadable.iter().copied().find(|(scope, it)| may_matter(scope, it));
        let Some((scope, item)) = found else { return Ok(()) };
        // A list that no plan asks for is forgotten, and the item with it.
        self.want(scope);
        refuse(item.to_string())
    }

    /// The resources of one collection below `parent`, without a pass over the others.
    pub fn children<T: Model>(
        &mut self,
        scope: &Scope,
        parent: &ResourceId,
        collection: &str,
    ) -> Step<Vec<&'a T>> {
        let from = self.listing(scope)?.range(parent.child(collection, "")..);
        let inside = from.take_while(|(id, _)| id.is_inside(parent));
        inside.filter_map(|(_, it)| readable(it).transpose()).collect()
    }

    pub fn zones(&mut self) -> Step<&'a [String]> {
        self.want(&Scope::Zones);
        self.observed.zones.as_deref().ok_or_else(|| self.unread(&Scope::Zones))
    }

    /// Passes once `scope` has been read since this was first asked about `about`.
    pub fn confirm(&mut self, scope: &Scope, about: &str) -> Step<()> {
        self.want(scope);
        let read = FreshRead { scope: scope.clone(), about: about.to_owned() };
        let is_made = self.observed.confirmed.contains(&read);
        self.reads.fresh.insert(read);
        if is_made { Ok(()) } else { Err(self.unread(scope)) }
    }

    /// Refuses for something seen in `scope`, but only after a fresh look.
    pub fn refuse_if_confirmed<T>(&mut self, scope: &Scope, about: &str, why: String) -> Step<T> {
        self.confirm(scope, about).and(refuse(why))
    }

    /// Keeps reading `scope` for as long as `id` is not as it should be.
    pub fn watch(&mut self, scope: &Scope, id: &ResourceId) {
        self.confirm(scope, id.as_str()).ok();
    }

    /// Passes when no operation, ours or anyone's, is running on the resource.
    pub fn at_rest(&mut self, scope: &Scope, id: &ResourceId, state: State) -> Step<()> {
        if self.is_pending(id) {
            return Err(self.awaiting(scope, id));
        }
        if state.is_busy() {
            self.watch(scope, id);
            return wait(format!("another operation is running on {}", id.short()));
        }
        Ok(())
    }

    /// Passes when what the resource shows is in effect. A Failed one awaits its repair.
    pub fn in_effect(&mut self, scope: &Scope, id: &ResourceId, state: State) -> Step<()> {
        if state == State::Succeeded {
            return Ok(());
        }
        self.at_rest(scope, id, state).and(Err(self.awaiting(scope, id)))
    }

    pub fn is_pending(&self, id: &ResourceId) -> bool {
        self.observed.pending.contains_key(id)
    }

    /// Whether Azure refused the latest read of the scope.
    pub fn is_denied(&self, scope: &Scope) -> bool {
        self.observed.failed_reads.get(scope).is_some_and(|read| read.denied)
    }

    /// The wait for a write to `id` and for the read that shows it.
    pub fn awaiting(&self, scope: &Scope, id: &ResourceId) -> Blocked {
        if self.observed.failed_reads.contains_key(scope) {
            return self.unread(scope);
        }
        Blocked::Wait(format!("writing {}", id.short()))
    }

    fn listing(&mut self, scope: &Scope) -> Step<&'a Listing> {
        self.want(scope);
        self.observed.listings.get(scope).ok_or_else(|| self.unread(scope))
    }

    fn unread(&self, scope: &Scope) -> Blocked {
        match self.observed.failed_reads.get(scope) {
            Some(read) => Blocked::Refuse(read.problem_with(scope)),
            None => Blocked::Wait(format!("reading {scope}")),
        }
    }
}
