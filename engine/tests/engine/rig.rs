//! A machine that runs an engine, and a plain map of what it should hold.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use ringkv_engine::{Engine, Error, Options, Stats, prepare_shards};
use ringkv_env::Core;
use ringkv_sim_world::{Drive, Image, Machine, Random, SimEnv, World};
use ringkv_wire::{Kind, Row, RowFields, TableId, Timestamp};

pub(crate) const DIR: &str = "/data";
/// Value sizes on either side of the line between small and large in [`Options::tiny`].
pub(crate) const SMALL: usize = 60;
pub(crate) const LARGE: usize = 3000;

pub(crate) fn seeds(usual: u64) -> std::ops::Range<u64> {
    let factor = std::env::var("RINGKV_SEEDS").map_or(1, |text| text.parse().expect("a number"));
    0..usual * factor
}

/// Keys that are multiples of four share one partition, and the rest are spread over two tables.
pub(crate) fn row(key: u32, timestamp: u64, value: Option<&[u8]>) -> Row {
    let name = key.to_be_bytes();
    let (partition, sort) =
        if key.is_multiple_of(4) { (&b"wide"[..], &name[..]) } else { (&name[..], &[][..]) };
    let fields = RowFields {
        table: TableId(key % 2),
        key: partition,
        sort,
        timestamp: Timestamp(timestamp),
        kind: if value.is_some() { Kind::Value } else { Kind::Tombstone },
        value: value.unwrap_or_default(),
        ..RowFields::default()
    };
    fields.encode().unwrap()
}

pub(crate) fn noise(random: &Random, bytes: usize) -> Vec<u8> {
    let mut noise: Vec<u8> =
        (0..bytes.div_ceil(8)).flat_map(|_| random.bits().to_le_bytes()).collect();
    noise.truncate(bytes);
    noise
}

/// What a read of one key may give.
#[derive(Clone, Default)]
pub(crate) struct Expected {
    /// The merge of all that was acknowledged or read. No read may give less.
    pub floor: Option<Row>,
    /// Accepted rows that would win over it, if they have survived.
    pub possible: Vec<Row>,
}

impl Expected {
    fn raise(&mut self, row: &Row) {
        let floor = self.floor.take().map_or(row.clone(), |floor| floor.merge(row.clone()));
        self.floor = Some(floor);
    }
}

pub(crate) type Model = BTreeMap<u32, Expected>;

pub(crate) struct Rig {
    pub world: World,
    pub machine: Machine,
    pub options: Options,
    pub shards: u16,
    pub model: Rc<RefCell<Model>>,
    clock: Rc<Cell<u64>>,
}

/// A running node's engines.
#[derive(Clone)]
pub(crate) struct Node {
    pub env: SimEnv,
    pub drive: Drive,
    pub random: Random,
    pub engines: Vec<Engine<SimEnv>>,
    pub model: Rc<RefCell<Model>>,
    clock: Rc<Cell<u64>>,
}

impl Rig {
    pub(crate) fn new(seed: u64) -> Self {
        let world = World::new(seed);
        world.set_time_limit(Duration::from_secs(100 * 24 * 3600));
        let machine = world.add_machine();
        machine.drive().make_directories(DIR);
        let (model, clock) = (Rc::default(), Rc::new(Cell::new(1000)));
        Self { world, machine, options: Options::tiny(), shards: 1, model, clock }
    }

    pub(crate) fn drive(&self) -> &Drive {
        self.machine.drive()
    }

    /// Starts the node, runs `script` and kills the process. Gives `None` if the power was cut.
    pub(crate) fn try_run<T: 'static>(
        &self,
        script: impl AsyncFnOnce(Node) -> T + 'static,
    ) -> Option<Result<T, Error>> {
        let (options, shards) = (self.options.clone(), self.shards);
        let (drive, random) = (self.drive().clone(), self.world.random().clone());
        let (model, clock) = (self.model.clone(), self.clock.clone());
        let result = self.world.block_on(self.machine.run(|env| async move {
            let mut engines = Vec::new();
            for home in prepare_shards(&env, Path::new(DIR), shards, &options).await? {
                engines.push(Engine::open(env.clone(), home, options.clone()).await?);
            }
            let node = Node { env: env.clone(), drive, random, engines, model, clock };
            // A script that hangs must not be left to run into the time limit of the world.
            let done = env.before(env.now() + Duration::from_secs(6 * 3600), script(node)).await;
            Ok(done.expect("the script hangs"))
        }));
        self.machine.kill();
        result
    }

    pub(crate) fn run<T: 'static>(&self, script: impl AsyncFnOnce(Node) -> T + 'static) -> T {
        self.try_run(script).expect("the power stays on").expect("the node starts")
    }

    pub(crate) fn cut_power(&self) {
        self.drive().heal();
        self.machine.power_cut();
    }

    /// Starts the node and requires every key to be right, with no damage in sight.
    pub(crate) fn verify(&self) {
        self.run(async |node| {
            node.verify().await;
            assert_eq!(node.warnings(), [""; 0]);
        });
    }

    pub(crate) fn save(&self) -> (Image, Model) {
        (self.drive().image(), self.model.borrow().clone())
    }

    pub(crate) fn restore(&self, (image, model): &(Image, Model)) {
        self.drive().restore(image);
        self.model.replace(model.clone());
    }

    pub(crate) fn files(&self, extension: &str) -> Vec<PathBuf> {
        files(self.drive(), extension)
    }
}

pub(crate) fn files(drive: &Drive, extension: &str) -> Vec<PathBuf> {
    let paths = drive.files().into_iter().map(|(path, _)| path);
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

impl Node {
    pub(crate) fn engine(&self) -> &Engine<SimEnv> {
        &self.engines[0]
    }

    pub(crate) fn engine_of(&self, row: &Row) -> &Engine<SimEnv> {
        &self.engines
            [usize::from(row.view().key().token().slice().shard(self.engines.len() as u16))]
    }

    pub(crate) fn tick(&self) -> u64 {
        self.clock.replace(self.clock.get() + 1)
    }

    /// The write is accepted or declined at once. The future follows it into the model.
    pub(crate) fn send(
        &self,
        key: u32,
        row: Row,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let commit = self.engine_of(&row).write(&[row.view()]);
        let model = self.model.clone();
        model
            .borrow_mut()
            .entry(key)
            .or_default()
            .possible
            .extend(commit.is_ok().then(|| row.clone()));
        async move {
            commit?.await?;
            model.borrow_mut().entry(key).or_default().raise(&row);
            Ok(())
        }
    }

    pub(crate) fn put(
        &self,
        key: u32,
        bytes: usize,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        self.send(key, row(key, self.tick(), Some(&noise(&self.random, bytes))))
    }

    pub(crate) async fn delete(&self, key: u32) -> Result<(), Error> {
        self.send(key, row(key, self.tick(), None)).await
    }

    /// Writes the keys, `together` at a time.
    pub(crate) async fn fill(
        &self,
        keys: impl IntoIterator<Item = u32>,
        bytes: usize,
        together: usize,
    ) {
        for keys in Vec::from_iter(keys).chunks(together) {
            for commit in Vec::from_iter(keys.iter().map(|&key| self.put(key, bytes))) {
                commit.await.unwrap();
            }
        }
    }

    /// Reads a key in every way there is, and says what is wrong with the answer, if anything.
    pub(crate) async fn judge(&self, key: u32) -> Result<Result<Option<Row>, String>, Error> {
        let probe = row(key, 0, None);
        let (engine, name) = (self.engine_of(&probe), probe.view().key());
        let floor = self.model.borrow().get(&key).and_then(|expected| expected.floor.clone());
        if floor.as_ref().is_some_and(|floor| engine.is_below(name, floor.view().timestamp())) {
            return Ok(Err(format!("key {key} is said to be below its own timestamp")));
        }
        let cached = engine.get_cached(name, |it| it.cloned());
        let got = engine.get(name).await?;
        assert!(cached.is_none_or(|cached| cached == got), "key {key} is cached wrongly");

        let mut model = self.model.borrow_mut();
        let expected = model.entry(key).or_default();
        let is_newer =
            |got: &Row| floor.as_ref().is_none_or(|floor| got.view().wins_over(floor.view()));
        if got != floor
            && !got.as_ref().is_some_and(|got| is_newer(got) && expected.possible.contains(got))
        {
            let [got, floor] = [got, floor].map(|row| row.map(|row| row.view().digest()));
            return Ok(Err(format!("key {key} gave {got:?} where {floor:?} was due")));
        }
        got.iter().for_each(|got| expected.raise(got));
        Ok(Ok(got))
    }

    /// Panics on a wrong answer.
    pub(crate) async fn read(&self, key: u32) -> Result<Option<Row>, Error> {
        Ok(self.judge(key).await?.unwrap())
    }

    /// Every key that was written, and a few that never were.
    pub(crate) fn keys(&self) -> Vec<u32> {
        let written = Vec::from_iter(self.model.borrow().range(..1 << 30).map(|(&key, _)| key));
        written.into_iter().chain((1 << 30)..(1 << 30) + 4).collect()
    }

    /// Reads every key, and gives those that fail with an error.
    pub(crate) async fn unreadable(&self) -> BTreeMap<u32, Error> {
        let mut failed = BTreeMap::new();
        for key in self.keys() {
            failed.extend(self.read(key).await.err().map(|error| (key, error)));
        }
        failed
    }

    pub(crate) async fn verify(&self) {
        let failed = self.unreadable().await;
        assert!(failed.is_empty(), "{:?}", failed.first_key_value());
    }

    pub(crate) async fn each(
        &self,
        call: impl AsyncFn(&Engine<SimEnv>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for engine in &self.engines {
            call(engine).await?;
        }
        Ok(())
    }

    pub(crate) async fn flush(&self) {
        self.each(Engine::flush).await.unwrap();
    }

    pub(crate) async fn compact(&self) {
        self.each(Engine::compact).await.unwrap();
    }

    pub(crate) async fn close(&self) {
        self.each(Engine::close).await.unwrap();
    }

    pub(crate) async fn idle(&self, seconds: u64) {
        self.env.sleep(Duration::from_secs(seconds)).await;
    }

    pub(crate) fn stats(&self) -> Stats {
        self.engine().stats()
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.engines.iter().flat_map(|engine| engine.stats().warnings).collect()
    }

    /// Leaves rows of every sort in tables, kept segments, a packed value file and the log.
    pub(crate) async fn populate(&self) {
        self.fill(0..40, SMALL, 8).await;
        self.fill(40..60, LARGE, 5).await;
        self.flush().await;
        self.fill((0..60).step_by(3), SMALL, 8).await;
        self.fill([1, 44], LARGE, 1).await;
        self.delete(2).await.unwrap();
        self.flush().await;
        self.fill(55..65, SMALL, 4).await;
        self.fill([5, 46, 47, 49], LARGE, 4).await;
        self.delete(50).await.unwrap();
    }
}
