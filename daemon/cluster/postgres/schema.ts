/** Increase it with any change to these tables, to a record's format, or to a call between nodes. */
export const CLUSTER_PROTOCOL = 1

export const SCHEMA = `
CREATE SCHEMA IF NOT EXISTS dsh_sidecar;

CREATE TABLE dsh_sidecar.cluster (
  id        uuid PRIMARY KEY,
  protocol  integer NOT NULL,
  salt      text NOT NULL,
  key_check bytea            -- decrypts only with the cluster's queuePersistKey; null if it has none
);

CREATE TABLE dsh_sidecar.nodes (
  name       text PRIMARY KEY,
  id         uuid NOT NULL UNIQUE,
  boot_id    uuid,           -- null after a shutdown
  draining   boolean NOT NULL DEFAULT false,
  seen_at    timestamptz NOT NULL DEFAULT now(),
  ready_at   timestamptz NOT NULL DEFAULT now(), -- when its dsh was last connected
  report     bytea,
  report_id  uuid
);

-- The latest value of everything that is replicated. Each node copies the rows above its cursor.
CREATE TABLE dsh_sidecar.records (
  key        text PRIMARY KEY,
  version    bigint NOT NULL UNIQUE,
  value      bytea NOT NULL,
  deleted_at timestamptz
);
CREATE INDEX ON dsh_sidecar.records (deleted_at) WHERE deleted_at IS NOT NULL;

-- The patches and git objects of finished tasks. A node downloads them when it needs them.
CREATE TABLE dsh_sidecar.files (
  owner_id    text NOT NULL, -- a task, or a session for the objects that belong to no task
  session_id  text NOT NULL, -- distinguishes the runs of a task
  path        text NOT NULL,
  chunk_index integer NOT NULL,
  content     bytea NOT NULL,
  PRIMARY KEY (owner_id, session_id, path, chunk_index)
);

-- Calls between nodes. A notification holds at most 8,000 bytes, and any role can send one.
CREATE UNLOGGED TABLE dsh_sidecar.messages (
  id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  sender    text NOT NULL,
  recipient text NOT NULL,
  sent_at   timestamptz NOT NULL DEFAULT now(),
  body      bytea NOT NULL
);
`
