openapi: 3.1.0
info:
  title: ringkv
  version: 0.1.0
  description: >
    See http.md. In JSON, bytes that are not UTF-8 go under the field's name with _base64 added.
servers:
  - url: http://127.0.0.1:7402
security: [{ token: [] }, {}]
paths:
  /kv/{key}:
    get:
      operationId: get
      summary: Read a row
      parameters:
        - $ref: "#/components/parameters/key"
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
        - $ref: "#/components/parameters/sort"
        - $ref: "#/components/parameters/min-timestamp"
        - $ref: "#/components/parameters/replica"
      responses:
        "200":
          description: The value, a counter's decimal or a set's JSON array
          headers:
            Ringkv-Timestamp: { schema: { type: integer } }
            Ringkv-Context: { schema: { type: string } }
          content: { application/octet-stream: {} }
        "300":
          description: The row has several siblings
          content: { application/json: { schema: { $ref: "#/components/schemas/Row" } } }
        default: { $ref: "#/components/responses/Error" }
    put:
      operationId: put
      summary: Store a value
      parameters:
        - $ref: "#/components/parameters/key"
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
        - $ref: "#/components/parameters/sort"
        - $ref: "#/components/parameters/timestamp"
        - $ref: "#/components/parameters/ttl"
        - $ref: "#/components/parameters/index"
        - $ref: "#/components/parameters/context"
      requestBody:
        required: true
        content:
          application/octet-stream: {}
      responses:
        "204": { $ref: "#/components/responses/Written" }
        default: { $ref: "#/components/responses/Error" }
    delete:
      operationId: delete
      summary: Delete a row
      parameters:
        - $ref: "#/components/parameters/key"
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
        - $ref: "#/components/parameters/sort"
        - $ref: "#/components/parameters/timestamp"
        - $ref: "#/components/parameters/context"
      responses:
        "204": { $ref: "#/components/responses/Written" }
        default: { $ref: "#/components/responses/Error" }
  /get:
    post:
      operationId: getMany
      summary: Read several rows
      parameters:
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [keys]
              properties:
                keys: { type: array, items: { $ref: "#/components/schemas/Key" } }
      responses:
        "200":
          description: A row or null for each key
          content:
            application/json:
              schema:
                type: object
                required: [rows]
                properties:
                  rows: { type: array, items: { $ref: "#/components/schemas/RowOrNull" } }
        default: { $ref: "#/components/responses/Error" }
  /batch/{key}:
    post:
      operationId: batch
      summary: Write rows of one partition together
      parameters:
        - $ref: "#/components/parameters/key"
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
        - $ref: "#/components/parameters/ttl"
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [rows]
              properties:
                rows: { type: array, items: { $ref: "#/components/schemas/BatchRow" } }
      responses:
        "204": { $ref: "#/components/responses/Written" }
        default: { $ref: "#/components/responses/Error" }
  /scan/{key}:
    get:
      operationId: scan
      summary: Read a page of a partition
      parameters:
        - $ref: "#/components/parameters/key"
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
        - $ref: "#/components/parameters/from"
        - $ref: "#/components/parameters/to"
        - $ref: "#/components/parameters/reverse"
        - $ref: "#/components/parameters/limit"
        - $ref: "#/components/parameters/cursor"
      responses:
        "200": { $ref: "#/components/responses/Page" }
        default: { $ref: "#/components/responses/Error" }
  /lookup/{name}/{term}:
    get:
      operationId: lookup
      summary: Read a page of the rows that carry an index term
      parameters:
        - $ref: "#/components/parameters/name"
        - $ref: "#/components/parameters/term"
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
        - $ref: "#/components/parameters/limit"
        - $ref: "#/components/parameters/cursor"
      responses:
        "200": { $ref: "#/components/responses/Page" }
        default: { $ref: "#/components/responses/Error" }
  /incr/{key}:
    post:
      operationId: increment
      summary: Add to a counter
      parameters:
        - $ref: "#/components/parameters/key"
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
        - $ref: "#/components/parameters/sort"
        - $ref: "#/components/parameters/delta"
      responses:
        "204": { $ref: "#/components/responses/Written" }
        default: { $ref: "#/components/responses/Error" }
  /set/{key}:
    post:
      operationId: changeSet
      summary: Add and remove members
      parameters:
        - $ref: "#/components/parameters/key"
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/consistency"
        - $ref: "#/components/parameters/sort"
        - $ref: "#/components/parameters/add"
        - $ref: "#/components/parameters/remove"
        - $ref: "#/components/parameters/context"
      responses:
        "204": { $ref: "#/components/responses/Written" }
        default: { $ref: "#/components/responses/Error" }
  /metrics:
    get:
      operationId: metrics
      summary: The node's metrics
      responses:
        "200": { description: Prometheus text, content: { text/plain: {} } }
        default: { $ref: "#/components/responses/Error" }
  /health:
    get:
      operationId: health
      summary: Whether the node is alive
      security: []
      responses:
        "200": { description: It is }
  /ready:
    get:
      operationId: ready
      summary: Whether it serves as a full member
      security: []
      responses:
        "200": { description: It does }
        default: { $ref: "#/components/responses/Error" }
components:
  securitySchemes:
    token: { type: http, scheme: bearer, description: Needed on a secure node }
  parameters:
    key: { name: key, in: path, required: true, schema: { type: string }, description: Percent-encoded bytes }
    name: { name: name, in: path, required: true, schema: { type: string }, description: The index's name }
    term: { name: term, in: path, required: true, schema: { type: string }, description: Percent-encoded bytes }
    table: { name: table, in: query, schema: { type: string, default: default }, description: "The table's name" }
    consistency: { name: consistency, in: query, schema: { type: string }, description: "one, quorum, all, local-one, local-quorum, each-quorum, sloppy-quorum or a number" }
    sort: { name: sort, in: query, schema: { type: string }, description: "The sort key" }
    min-timestamp: { name: min-timestamp, in: query, schema: { type: integer, format: int64 }, description: "Answer only with a version at or above this" }
    replica: { name: replica, in: query, schema: { type: string }, description: "Read this node's copy alone" }
    timestamp: { name: timestamp, in: query, schema: { type: integer, format: int64 }, description: "Microseconds since 1970" }
    ttl: { name: ttl, in: query, schema: { type: string }, description: "A duration, such as 60s" }
    index: { name: index, in: query, schema: { type: array, items: { type: string } }, description: "NAME=TERM" }
    context: { name: context, in: query, schema: { type: string }, description: "The Ringkv-Context of the read that this write follows" }
    from: { name: from, in: query, schema: { type: string }, description: "The lowest sort key" }
    to: { name: to, in: query, schema: { type: string }, description: "Sort keys are below this" }
    reverse: { name: reverse, in: query, schema: { type: boolean }, description: "Highest sort key first" }
    limit: { name: limit, in: query, schema: { type: integer, default: 1000 }, description: "Rows in the page, at most" }
    cursor: { name: cursor, in: query, schema: { type: string }, description: "From the last page" }
    delta: { name: delta, in: query, schema: { type: integer, format: int64, default: 1 }, description: "It may be negative" }
    add: { name: add, in: query, schema: { type: array, items: { type: string } }, description: "Members to add" }
    remove: { name: remove, in: query, schema: { type: array, items: { type: string } }, description: "Members to remove" }
  responses:
    Written:
      description: It is synced on as many replicas as the level asks
      headers:
        Ringkv-Timestamp: { schema: { type: integer }, description: In lww tables }
        Ringkv-Sloppy: { schema: { type: boolean }, description: Set if a stand-in was counted }
    Page:
      description: Ask again with the cursor until it is null
      content:
        application/json:
          schema:
            type: object
            properties:
              rows: { type: array, items: { $ref: "#/components/schemas/Row" } }
              cursor: { type: [string, "null"] }
    Error:
      description: Nothing changed, unless it is a 504
      content:
        application/json:
          schema:
            type: object
            properties:
              error: { enum: [invalid, unauthenticated, forbidden, not_found, superseded, too_large, refused, unknown] }
              message: { type: string }
  schemas:
    Key:
      type: object
      properties: { key: { type: string }, sort: { type: string } }
    BatchRow:
      type: object
      properties:
        sort: { type: string }
        value: { type: string }
        delete: { type: boolean }
        index: { type: object, additionalProperties: { type: string } }
    Row:
      type: object
      description: As the command line prints it
      properties:
        key: { type: string }
        sort: { type: string }
        value: { type: string }
        timestamp: { type: integer, format: int64 }
        siblings: { type: array, items: { type: object, properties: { value: { type: string } } } }
        context: { type: string }
    RowOrNull:
      oneOf: [{ $ref: "#/components/schemas/Row" }, { type: "null" }]
