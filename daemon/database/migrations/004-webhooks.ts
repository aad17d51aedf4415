export default `
-- One row for each event and receiver, until the receiver has taken it. It outlives its job.
CREATE TABLE webhook_outbox (
  id         TEXT PRIMARY KEY,
  receiver   TEXT NOT NULL,
  seq        INTEGER NOT NULL, -- counts within the receiver
  job_id     TEXT NOT NULL,
  prompt_id  TEXT,             -- null for a finish
  body       ANY NOT NULL,
  attempts   INTEGER NOT NULL DEFAULT 0,
  created_at INTEGER NOT NULL,
  UNIQUE (receiver, seq)
) STRICT;
CREATE INDEX webhook_outbox_next ON webhook_outbox (receiver, attempts, seq);
CREATE INDEX webhook_outbox_age ON webhook_outbox (created_at);
CREATE INDEX webhook_outbox_prompts ON webhook_outbox (job_id) WHERE prompt_id IS NOT NULL;

-- A prompt outlives a restart of the daemon, and is not announced a second time.
CREATE TABLE announced_prompts (
  job_id    TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  prompt_id TEXT NOT NULL,
  PRIMARY KEY (job_id, prompt_id)
) STRICT, WITHOUT ROWID;
`
