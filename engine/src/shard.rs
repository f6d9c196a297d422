//! The state that a shard's tasks share, and how it is opened.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use ahash::RandomState;
use ringkv_env::{Budget, PlantedBug, Signal, Space, Tasks};
use ringkv_wire::{KeyRef, Timestamp};

use crate::background::{Chores, Ordering, Purging, Releasing};
use crate::cache::Cache;
use crate::damage::Damage;
use crate::error::During;
use crate::files::{self, FileName, Files, StoredFile};
use crate::heal::Healing;
use crate::log::Log;
use crate::manifest::{MANIFEST, Manifest};
use crate::memtable::Memtable;
use crate::read::Gets;
use crate::version::Version;
use crate::{Error, Host, Options, ShardHome};

/// The pauses after which a failed read is tried again.
const READ_RETRY_MS: [u64; 4] = [10, 100, 500, 2000];

pub(crate) type KeyFilter = Rc<dyn Fn(KeyRef<'_>) -> bool>;

/// A memtable that is being flushed.
pub(crate) struct Frozen {
    pub rows: Rc<Memtable>,
    /// The requests for a flush that it answers.
    pub ticket: u64,
}

/// What a manifest on disk may refer to, and so must not be deleted.
#[derive(Default)]
pub(crate) struct Pinned {
    pub versions: Vec<Rc<Version>>,
    #[expect(dead_code, reason = "held only to keep the files")]
    pub unlisted: Vec<Rc<StoredFile>>,
}

pub(crate) struct Shard<E: Host> {
    pub env: E,
    pub home: ShardHome,
    pub options: Options,
    pub files: Files<E>,
    pub log: Log<E>,

    pub active: RefCell<Memtable>,
    pub frozen: RefCell<Option<Frozen>>,
    pub freezes: Cell<u64>,
    pub version: RefCell<Rc<Version>>,
    pub pinned: RefCell<Pinned>,
    pub highest_readable: Cell<Option<Timestamp>>,
    pub cache: Cache,
    pub reading: Budget,
    pub gets: Gets,
    /// How long commits have been held back in all.
    pub stalled: Cell<Duration>,
    pub is_retired: RefCell<KeyFilter>,
    pub releasing: Releasing,
    pub purging: Purging,
    pub ordering: Ordering,
    pub healing: Healing,
    /// As last seen.
    pub space: Cell<Option<Space>>,
    /// Set while no writes are coming.
    pub is_settling: Cell<bool>,

    pub tasks: Tasks,
    pub chores: Chores,
    /// For every change that a background task may be waiting for.
    pub changed: Signal,
}

impl<E: Host> Shard<E> {
    /// Recovers the shard. It writes nothing, so it works on a full disk.
    pub(crate) async fn open(env: E, mut home: ShardHome, options: Options) -> Result<Self, Error> {
        let hasher =
            RandomState::with_seeds(env.random(), env.random(), env.random(), env.random());
        let files = Files::new(&env, &home, &options, hasher.clone());
        // A process that was killed may have left the manifest's name unsynced.
        env.sync_dir(&home.dir).await.during("sync", &home.dir)?;
        let loaded = Manifest::load(&env, &home.dir, &files.trash).await?;
        let Manifest { salt, next_serial, highest_logged, version } = loaded.contents;

        let present = BTreeSet::from_iter(files::list(&env, &home.dir).await?);
        let listed = BTreeSet::from_iter(version.files().map(|file| file.name));
        let after_present = present.last().map_or(0, |name| name.serial() + 1);
        files.next_serial.set(next_serial.max(after_present));
        let unlisted =
            present.difference(&listed).map(|&name| StoredFile::new(name, 0, &files.trash));
        let mut unlisted: Vec<_> = unlisted.collect();
        // Otherwise the other copy may list them.
        if loaded.copies_agree {
            unlisted.clear();
        }

        home.follows_crash |= version.log.iter().any(|segment| segment.end.get().is_none());
        let shard = Self {
            purging: Purging::default(),
            ordering: Ordering::default(),
            releasing: Releasing::default(),
            healing: Healing::new(&version),
            log: Log::new(salt, highest_logged),
            active: Memtable::new(&options).into(),
            frozen: None.into(),
            freezes: 0.into(),
            highest_readable: version.highest.into(),
            version: version.clone().into(),
            pinned: Pinned { versions: vec![version], unlisted }.into(),
            cache: Cache::new(options.cache_bytes, hasher),
            gets: Gets::default(),
            stalled: Cell::default(),
            reading: Budget::new(options.read_bytes),
            is_retired: RefCell::new(Rc::new(|_| false)),
            space: None.into(),
            is_settling: false.into(),
            tasks: Tasks::default(),
            chores: Chores::default(),
            changed: Signal::default(),
            env,
            home,
            options,
            files,
        };
        shard.record_missing(&present);
        shard.replay().await?;
        Ok(shard)
    }

    fn record_missing(&self, present: &BTreeSet<FileName>) {
        let version = self.version();
        let values = version.values.values().map(|file| Damage {
            file: file.name,
            offset: 0,
            tokens: self.home.tokens(),
            lost_up_to: None,
            table: None,
        });
        for damage in version.tables().map(|table| table.lost()).chain(values) {
            if !present.contains(&damage.file) {
                self.record_damage(damage, &self.files.damaged(damage.file, 0, files::MISSING));
            }
        }
    }

    pub(crate) fn version(&self) -> Rc<Version> {
        self.version.borrow().clone()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.version.borrow().highest.is_none() && self.memtable_bytes() == 0 && self.log.is_idle()
    }

    pub(crate) fn notify(&self) {
        self.changed.notify();
        self.log.wake.notify();
        self.ordering.wake.notify();
    }

    /// Makes a changed version current at once, and has it stored soon. The files that it drops
    /// stay on disk until then.
    pub(crate) fn edit(&self, change: impl FnOnce(&mut Version)) {
        let mut version = Version::clone(&self.version.borrow());
        change(&mut version);
        version.settle();
        self.highest_readable.set(self.highest_readable.get().max(version.highest));
        self.version.replace(version.into());
        self.ask(&self.chores.manifest);
    }

    /// Stores the current version. Only one call may be under way.
    pub(crate) async fn store_manifest(&self) -> Result<(), Error> {
        let version = self.version();
        let payload = Manifest {
            salt: self.log.salt,
            next_serial: self.files.next_serial.get(),
            highest_logged: self.log.highest.get(),
            version: version.clone(),
        }
        .encode();
        // Even a store that fails may reach the disk.
        if !self.pinned.borrow().versions.iter().any(|pinned| Rc::ptr_eq(pinned, &version)) {
            self.pinned.borrow_mut().versions.push(version.clone());
        }
        self.files.count_written(2 * payload.len().next_multiple_of(ringkv_env::BLOCK_BYTES));
        MANIFEST.store(&self.env, &self.home.dir, &payload).await?;
        self.pinned.replace(Pinned { versions: vec![version], unlisted: Vec::new() });
        Ok(())
    }

    pub(crate) fn record_damage(&self, damage: Damage, error: &Error) {
        if self.env.has_bug(PlantedBug::ForgetDamage) {
            return;
        }
        self.healing.note(damage.file);
        if !self.version.borrow().damage.iter().any(|known| known.covers(&damage)) {
            tracing::error!("{error}");
            self.edit(|version| damage.add_to(&mut version.damage));
        }
    }

    /// Turns damage into a record of it and `None`. Other errors stay errors.
    pub(crate) fn unless_damaged<T>(
        &self,
        result: Result<T, Error>,
        damage: impl FnOnce() -> Damage,
    ) -> Result<Option<T>, Error> {
        match result {
            Err(error @ Error::Damaged { .. }) => {
                self.record_damage(damage(), &error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Repeats a read that the device fails. If it keeps failing while the manifest can be read,
    /// the fault is in that place and not in the whole disk, and so counts as damage.
    pub(crate) async fn patiently<T>(
        &self,
        read: impl AsyncFn() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut pauses = READ_RETRY_MS.into_iter();
        let mut disk_works = false;
        loop {
            let result = read().await;
            let Err(Error::Io { action: "read", path, .. }) = &result else { return result };
            if disk_works {
                let cause = "the disk cannot read part of it";
                return Err(Error::Damaged { path: path.clone(), offset: 0, cause });
            }
            match pauses.next() {
                Some(ms) => self.rest(Duration::from_millis(ms), || false).await?,
                None => {
                    Box::pin(MANIFEST.load(&self.env, &self.home.dir, |_| Ok(()))).await?;
                    disk_works = true;
                }
            }
        }
    }

    /// For every loop of a background task: yields if others wait, and fails once the shard stops.
    pub(crate) async fn pace(&self) -> Result<(), Error> {
        self.env.pace().await;
        if self.tasks.is_stopping() { Err(Error::Closed) } else { Ok(()) }
    }

    pub(crate) async fn wait_until(&self, condition: impl Fn() -> bool) -> Result<(), Error> {
        self.changed.wait_until(|| self.tasks.is_stopping() || condition()).await;
        if self.tasks.is_stopping() { Err(Error::Closed) } else { Ok(()) }
    }

    /// Sleeps, but no longer than until `is_urgent` holds.
    pub(crate) async fn rest(
        &self,
        time: Duration,
        is_urgent: impl Fn() -> bool,
    ) -> Result<(), Error> {
        self.env.before(self.env.now() + time, self.wait_until(is_urgent)).await.unwrap_or(Ok(()))
    }
}
