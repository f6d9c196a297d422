//! The operations of both clients, written once.

/// Expands to a client's public methods: `async` ones if given `async await`. The client supplies
/// `new`, `call`, `call_all` and a field `timeout`.
macro_rules! operations {
    ($($async:tt $await:tt)?) => {
        /// As [`new`](Self::new), and then makes sure that the cluster answers.
        pub $($async)? fn connect(addresses: &str) -> Result<Self, $crate::Error> {
            let client = Self::new(addresses)$(.$await)??;
            client.cluster()$(.$await)??;
            Ok(client)
        }

        /// A handle to the same connections whose operations end within `timeout`. Otherwise they
        /// have 5 seconds, and flush, compact and repair as long as they need.
        #[must_use]
        pub fn with_timeout(&self, timeout: std::time::Duration) -> Self {
            Self { timeout: Some(timeout), ..self.clone() }
        }

        /// Reads a plain key from the default table.
        pub $($async)? fn get(
            &self,
            key: impl AsRef<[u8]>,
        ) -> Result<Option<$crate::Entry>, $crate::Error> {
            self.get_with(key, Default::default())$(.$await)?
        }

        /// Reads a row. `None` means that it is absent, never that it could not be read.
        pub $($async)? fn get_with(
            &self,
            key: impl AsRef<[u8]>,
            options: $crate::GetOptions<'_>,
        ) -> Result<Option<$crate::Entry>, $crate::Error> {
            match self.run(Request::Get { key: key.as_ref(), options })$(.$await)?? {
                Output::Found(entry) => Ok(Some(entry)),
                _ => Ok(None),
            }
        }

        /// Stores a plain key in the default table.
        pub $($async)? fn put(
            &self,
            key: impl AsRef<[u8]>,
            value: impl AsRef<[u8]>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            self.put_with(key, value, Default::default())$(.$await)?
        }

        /// Stores a row.
        pub $($async)? fn put_with(
            &self,
            key: impl AsRef<[u8]>,
            value: impl AsRef<[u8]>,
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let request = Request::Put { key: key.as_ref(), value: value.as_ref(), options };
            Ok($crate::operations::output!(Written, self.run(request)$(.$await)??))
        }

        /// Deletes a plain key from the default table.
        pub $($async)? fn delete(
            &self,
            key: impl AsRef<[u8]>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            self.delete_with(key, Default::default())$(.$await)?
        }

        /// Deletes a row, whether or not it exists.
        pub $($async)? fn delete_with(
            &self,
            key: impl AsRef<[u8]>,
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let request = Request::Delete { key: key.as_ref(), options };
            Ok($crate::operations::output!(Written, self.run(request)$(.$await)??))
        }

        /// The nodes that hold a key of `table`, first choice first.
        pub $($async)? fn locate(
            &self,
            table: &str,
            key: impl AsRef<[u8]>,
        ) -> Result<Vec<$crate::Member>, $crate::Error> {
            let request = Request::Locate { key: key.as_ref(), table };
            Ok($crate::operations::output!(Replicas, self.run(request)$(.$await)??))
        }

        /// The cluster's members and tables, as a node now knows them.
        pub $($async)? fn cluster(&self) -> Result<std::sync::Arc<$crate::Cluster>, $crate::Error> {
            Ok($crate::operations::output!(Cluster, self.run(Request::Describe)$(.$await)??))
        }

        /// Each node's health and figures, and what an operator should know.
        pub $($async)? fn status(&self) -> Result<$crate::Status, $crate::Error> {
            Ok(*$crate::operations::output!(Status, self.run(Request::Status)$(.$await)??))
        }

        /// The tables, oldest first.
        pub $($async)? fn tables(&self) -> Result<Vec<$crate::Table>, $crate::Error> {
            Ok(self.cluster()$(.$await)??.tables.clone())
        }

        /// Creates a table. If the outcome is unknown, [`tables`](Self::tables) shows it.
        pub $($async)? fn create_table(&self, spec: &$crate::TableSpec) -> Result<(), $crate::Error> {
            self.run(Request::CreateTable(spec))$(.$await)?.map(drop)
        }

        /// Drops a table with all its rows.
        pub $($async)? fn drop_table(&self, name: &str) -> Result<(), $crate::Error> {
            self.run(Request::DropTable(name))$(.$await)?.map(drop)
        }

        /// Writes the memtables of every reachable node to SSTables. Look at each node's result.
        pub $($async)? fn flush(&self) -> Result<Vec<$crate::NodeOutcome>, $crate::Error> {
            self.on_every_node(Request::Flush, drop)$(.$await)?
        }

        /// Compacts every reachable node, which may take hours. Look at each node's result.
        pub $($async)? fn compact(&self) -> Result<Vec<$crate::NodeOutcome>, $crate::Error> {
            self.on_every_node(Request::Compact, drop)$(.$await)?
        }

        /// Has every reachable node lead its share of a comparison of all replicas, which may take
        /// hours. Look at each node's result.
        pub $($async)? fn repair(
            &self,
        ) -> Result<Vec<$crate::NodeOutcome<$crate::RepairTally>>, $crate::Error> {
            let tally = |output| *$crate::operations::output!(Repaired, output);
            self.on_every_node(Request::Repair, tally)$(.$await)?
        }

        $($async)? fn run(&self, request: Request<'_>) -> Result<Output, $crate::Error> {
            self.call(request, self.timeout.unwrap_or($crate::core::TIMEOUT_DEFAULT))$(.$await)?
        }

        $($async)? fn on_every_node<T>(
            &self,
            request: fn($crate::NodeId) -> Request<'static>,
            unwrap: fn(Output) -> T,
        ) -> Result<Vec<$crate::NodeOutcome<T>>, $crate::Error> {
            let members = self.cluster()$(.$await)??.members.clone();
            let requests: Vec<_> = members.iter().map(|member| request(member.id)).collect();
            let timeout = self.timeout.unwrap_or($crate::core::TIMEOUT_MAX);
            let results = self.call_all(&requests, timeout)$(.$await)?;
            let outcome = |(node, result): (_, Result<_, _>)| $crate::NodeOutcome {
                node,
                result: result.map(unwrap),
            };
            Ok(members.into_iter().zip(results).map(outcome).collect())
        }
    };
}

/// Unwraps the one kind of output that the core gives for a request.
macro_rules! output {
    ($variant:ident, $output:expr) => {
        match $output {
            Output::$variant(inner) => inner,
            other => unreachable!("{other:?} is the output of another request"),
        }
    };
}

pub(crate) use {operations, output};
