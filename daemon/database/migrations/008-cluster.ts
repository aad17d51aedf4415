export default `
-- seq becomes a time in microseconds, so that the tasks of several nodes have one order.
UPDATE jobs SET seq = ordered.time * 1000 + jobs.seq
  FROM (SELECT id, max(created_at) OVER (ORDER BY seq) AS time FROM jobs) AS ordered WHERE ordered.id = jobs.id;
ALTER TABLE jobs ADD COLUMN node TEXT; -- null on the task's own node, and empty until a node takes it
ALTER TABLE jobs ADD COLUMN shared INTEGER NOT NULL DEFAULT 0;
ALTER TABLE clones ADD COLUMN shared INTEGER NOT NULL DEFAULT 0;
ALTER TABLE clones ADD COLUMN archived INTEGER NOT NULL DEFAULT 0; -- its directory is not on this node
CREATE INDEX clones_session ON clones (session_id);

-- The case-folded texts of a finished task that a search matches. A missing row is computed from job_texts.
CREATE TABLE search_texts (seq INTEGER PRIMARY KEY REFERENCES jobs (seq) ON DELETE CASCADE, value ANY NOT NULL) STRICT;

-- The shared tasks that have a job in the cluster's queue.
CREATE TABLE queue_entries (
  job_id      TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
  seq         INTEGER NOT NULL,
  queue_group TEXT NOT NULL,
  lease       INTEGER          -- the job's retry count, while a node has the task
) STRICT, WITHOUT ROWID;
CREATE INDEX queue_entries_ready ON queue_entries (queue_group, seq) WHERE lease IS NULL;

-- The sessions whose tasks continued in a new session, because their clone was on another node.
CREATE TABLE session_redirects (id TEXT PRIMARY KEY, target_id TEXT NOT NULL) STRICT, WITHOUT ROWID;

-- The records that have changed on this node, and that the cluster's database does not have yet.
CREATE TABLE cluster_outbox (
  seq  INTEGER PRIMARY KEY AUTOINCREMENT,
  kind TEXT NOT NULL,
  id   TEXT NOT NULL,
  deferred INTEGER NOT NULL DEFAULT 0, -- no call waits for it: it predates the join, or has expired
  UNIQUE (kind, id)
) STRICT;
CREATE INDEX cluster_outbox_order ON cluster_outbox (deferred, seq);
`
