//! The tree of names, as readers see it and as it is on the device.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::mem::take;
use std::path::{Component, Path, PathBuf};
use std::rc::{Rc, Weak};

use ringkv_env::Space;

use super::Survival;
use super::inode::Inode;
use crate::Random;

const CAPACITY_BYTES_DEFAULT: u64 = 1 << 40;

pub(super) type SharedInode = Rc<RefCell<Inode>>;
pub(super) type SharedDirectory = Rc<RefCell<Directory>>;
type Names = BTreeMap<String, Node>;
/// Names that are bound or unbound together.
type Change = Vec<(String, Option<Node>)>;

#[derive(Clone)]
enum Node {
    File(SharedInode),
    Directory(SharedDirectory),
}

#[derive(Clone, Default)]
pub(super) struct Directory {
    number: u64,
    visible: Names,
    durable: Names,
    /// Oldest first. The last is change number `changes - 1`.
    unsynced: Vec<Change>,
    changes: usize,
}

#[derive(Default)]
pub(super) struct Volume {
    root: SharedDirectory,
    nodes_made: u64,
    /// A file without a name takes space for as long as it is open.
    open: Vec<Weak<SharedInode>>,
    pub(super) capacity_bytes: Option<u64>,
}

fn apply(names: &mut Names, change: Change) {
    for (name, node) in change {
        match node {
            Some(node) => names.insert(name, node),
            None => names.remove(&name),
        };
    }
}

fn names_in(path: &Path) -> impl Iterator<Item = String> {
    path.components().filter_map(|component| match component {
        Component::Normal(name) => Some(name.to_string_lossy().into_owned()),
        _ => None,
    })
}

impl Directory {
    fn change(&mut self, change: Change) {
        apply(&mut self.visible, change.clone());
        self.unsynced.push(change);
        self.changes += 1;
    }

    /// Changes a name behind the process's back, durably.
    fn force(&mut self, name: String, node: Option<Node>) {
        self.unsynced.iter_mut().for_each(|change| change.retain(|(other, _)| *other != name));
        apply(&mut self.visible, vec![(name.clone(), node.clone())]);
        apply(&mut self.durable, vec![(name, node)]);
    }

    pub(super) fn mark(&self) -> usize {
        self.changes
    }

    pub(super) fn sync(&mut self, mark: usize) {
        let covered = self.unsynced.len().saturating_sub(self.changes - mark);
        self.unsynced.drain(..covered).for_each(|change| apply(&mut self.durable, change));
    }

    pub(super) fn list(&self) -> Vec<String> {
        self.visible.keys().cloned().collect()
    }

    fn lose_power(&mut self, random: &Random) {
        let survival = Survival::draw(random);
        for change in take(&mut self.unsynced) {
            if survival.spares(random) {
                apply(&mut self.durable, change);
            }
        }
        self.visible = self.durable.clone();
        for node in self.visible.values() {
            match node {
                Node::File(inode) => inode.borrow_mut().lose_power(random),
                Node::Directory(directory) => directory.borrow_mut().lose_power(random),
            }
        }
    }

    fn visit_files(&self, path: &Path, visit: &mut impl FnMut(PathBuf, &Inode)) {
        for (name, node) in &self.visible {
            match node {
                Node::File(inode) => visit(path.join(name), &inode.borrow()),
                Node::Directory(inner) => inner.borrow().visit_files(&path.join(name), visit),
            }
        }
    }

    /// `copies` keeps the names of one node together.
    fn deep_copy(&self, copies: &mut BTreeMap<u64, Node>) -> SharedDirectory {
        let mut copy = self.clone();
        let unsynced = copy.unsynced.iter_mut().flatten().filter_map(|(_, node)| node.as_mut());
        for node in copy.visible.values_mut().chain(copy.durable.values_mut()).chain(unsynced) {
            let number = match node {
                Node::File(inode) => inode.borrow().number,
                Node::Directory(directory) => directory.borrow().number,
            };
            *node = copies.get(&number).cloned().unwrap_or_else(|| match node {
                Node::File(inode) => Node::File(Rc::new(RefCell::clone(inode))),
                Node::Directory(inner) => Node::Directory(inner.borrow().deep_copy(copies)),
            });
            copies.insert(number, node.clone());
        }
        Rc::new(RefCell::new(copy))
    }
}

impl Clone for Volume {
    fn clone(&self) -> Self {
        let root = self.root.borrow().deep_copy(&mut BTreeMap::new());
        Self { root, open: Vec::new(), ..*self }
    }
}

impl Volume {
    fn find(&self, path: &Path) -> io::Result<Node> {
        names_in(path).try_fold(Node::Directory(self.root.clone()), |node, name| match node {
            Node::File(_) => Err(ErrorKind::NotADirectory.into()),
            Node::Directory(directory) => {
                directory.borrow().visible.get(&name).cloned().ok_or(ErrorKind::NotFound.into())
            }
        })
    }

    pub(super) fn file(&self, path: &Path) -> io::Result<SharedInode> {
        match self.find(path)? {
            Node::File(inode) => Ok(inode),
            Node::Directory(_) => Err(ErrorKind::IsADirectory.into()),
        }
    }

    pub(super) fn directory(&self, path: &Path) -> io::Result<SharedDirectory> {
        match self.find(path)? {
            Node::File(_) => Err(ErrorKind::NotADirectory.into()),
            Node::Directory(directory) => Ok(directory),
        }
    }

    fn place_of(&self, path: &Path) -> io::Result<(SharedDirectory, String)> {
        let name = names_in(path).last().ok_or(ErrorKind::InvalidInput)?;
        Ok((self.directory(path.parent().ok_or(ErrorKind::InvalidInput)?)?, name))
    }

    fn bind(&self, path: &Path, node: Node) -> io::Result<()> {
        let (directory, name) = self.place_of(path)?;
        if directory.borrow().visible.contains_key(&name) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        directory.borrow_mut().change(vec![(name, Some(node))]);
        Ok(())
    }

    fn unbind(&self, path: &Path) -> io::Result<()> {
        let (directory, name) = self.place_of(path)?;
        directory.borrow_mut().change(vec![(name, None)]);
        Ok(())
    }

    fn new_file(&mut self, bytes: &[u8]) -> Node {
        self.nodes_made += 1;
        Node::File(Rc::new(RefCell::new(Inode::new(self.nodes_made, bytes))))
    }

    fn new_directory(&mut self) -> SharedDirectory {
        self.nodes_made += 1;
        Rc::new(RefCell::new(Directory { number: self.nodes_made, ..Directory::default() }))
    }

    pub(super) fn create(&mut self, path: &Path) -> io::Result<Rc<SharedInode>> {
        let file = self.new_file(&[]);
        self.bind(path, file)?;
        self.open(path)
    }

    pub(super) fn open(&mut self, path: &Path) -> io::Result<Rc<SharedInode>> {
        let handle = Rc::new(self.file(path)?);
        self.open.retain(|handle| handle.strong_count() > 0);
        self.open.push(Rc::downgrade(&handle));
        Ok(handle)
    }

    pub(super) fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let file = Node::File(self.file(from)?);
        let ((directory, from), (_, to)) = (self.place_of(from)?, self.place_of(to)?);
        directory.borrow_mut().change(vec![(from, None), (to, Some(file))]);
        Ok(())
    }

    pub(super) fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.bind(to, Node::File(self.file(from)?))
    }

    pub(super) fn remove(&self, path: &Path) -> io::Result<()> {
        self.file(path)?;
        self.unbind(path)
    }

    pub(super) fn create_dir(&mut self, path: &Path) -> io::Result<()> {
        if self.directory(path).is_ok() {
            return Ok(());
        }
        let directory = self.new_directory();
        self.bind(path, Node::Directory(directory))
    }

    pub(super) fn remove_dir(&self, path: &Path) -> io::Result<()> {
        if !self.directory(path)?.borrow().visible.is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        self.unbind(path)
    }

    pub(super) fn force_directories(&mut self, path: &Path) -> SharedDirectory {
        names_in(path).fold(self.root.clone(), |parent, name| {
            let directory = match parent.borrow().visible.get(&name) {
                Some(Node::Directory(directory)) => directory.clone(),
                _ => self.new_directory(),
            };
            parent.borrow_mut().force(name, Some(Node::Directory(directory.clone())));
            directory
        })
    }

    /// Durably sets a file's bytes, or removes it.
    pub(super) fn force_file(&mut self, path: &Path, bytes: Option<&[u8]>) {
        let directory = self.force_directories(path.parent().expect("a file has a directory"));
        let name = names_in(path).last().expect("a file has a name");
        directory.borrow_mut().force(name, bytes.map(|bytes| self.new_file(bytes)));
    }

    pub(super) fn visit_files(&self, mut visit: impl FnMut(PathBuf, &Inode)) {
        self.root.borrow().visit_files(Path::new("/"), &mut visit);
    }

    pub(super) fn used_bytes(&self) -> u64 {
        let mut lengths = BTreeMap::new();
        let mut count = |inode: &Inode| lengths.insert(inode.number, inode.length() as u64);
        self.visit_files(|_, inode| _ = count(inode));
        self.open.iter().filter_map(Weak::upgrade).for_each(|open| _ = count(&open.borrow()));
        lengths.values().sum()
    }

    pub(super) fn space(&self) -> Space {
        let total_bytes = self.capacity_bytes.unwrap_or(CAPACITY_BYTES_DEFAULT);
        Space { total_bytes, free_bytes: total_bytes.saturating_sub(self.used_bytes()) }
    }

    /// How long the file could grow now.
    pub(super) fn length_max(&self, inode: &SharedInode) -> usize {
        let free = self.capacity_bytes.map_or(CAPACITY_BYTES_DEFAULT, |_| self.space().free_bytes);
        inode.borrow().length() + free as usize
    }

    pub(super) fn lose_power(&mut self, random: &Random) {
        self.open.clear();
        self.root.borrow_mut().lose_power(random);
    }
}
