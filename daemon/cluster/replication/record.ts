/** The latest value of one replicated thing. `value` is absent after its deletion. */
export interface ClusterRecord<Value = unknown> {
  kind: string
  id: string
  value?: Value
  /** The id of the node that wrote it. A name can be used again. */
  publisher: string
}

export interface Trigger {
  /** Such as `UPDATE OF state ON changes`. */
  event: string
  /** SQL expressions over `new`, or over `old` for a deletion. */
  id: string
  condition?: string
  isDeferred?: boolean
}

/** Converts between the store's rows and the records of one kind. */
export interface RecordKind<Value = unknown> {
  name: string
  /** The writes that add a record to the outbox. */
  triggers: Trigger[]
  /** A query for the `id` of each record that a node brings when it joins. */
  selectInitialIds?: string
  /** Runs before a record of the outbox is published. */
  prepare?(id: string): Promise<void>
  read(id: string): Value | undefined
  /** Runs inside `Store.write`. May return a function to call after the commit. */
  write(record: ClusterRecord<Value>): (() => void) | void
  /** By default, an unpublished local change replaces an incoming record. */
  overridesLocalChange?(record: ClusterRecord<Value>, entry: { deferred: number }): boolean
}
