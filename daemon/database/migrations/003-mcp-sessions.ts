export default `
-- Sessions of the 2025 protocol revisions, so that clients keep theirs across a restart.
CREATE TABLE mcp_sessions (
  id           TEXT PRIMARY KEY,
  owner        TEXT NOT NULL,
  user_agent   TEXT NOT NULL,
  can_elicit   INTEGER NOT NULL,
  connected_at INTEGER NOT NULL,
  seen_at      INTEGER NOT NULL -- saved now and then, not at each request
) STRICT, WITHOUT ROWID;

CREATE TABLE mcp_subscriptions (
  session_id TEXT NOT NULL REFERENCES mcp_sessions (id) ON DELETE CASCADE,
  uri        TEXT NOT NULL,
  PRIMARY KEY (session_id, uri)
) STRICT, WITHOUT ROWID;
`
