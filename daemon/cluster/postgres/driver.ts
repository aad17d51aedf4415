// A bundle of its own, so that a sidecar without a cluster never loads these libraries.
import { Client as PgClient, type ClientConfig } from 'pg'

export { Pool } from 'pg'
export { PgBoss } from 'pg-boss'
export { parseIntoClientConfig } from 'pg-connection-string'

/** pg leaves the socket open when authentication fails on the client's side, as it does without a password. */
export class Client extends PgClient {
  constructor(config?: ClientConfig) {
    super(config)
    this.connection.on('error', () => this.connection.stream.destroy())
  }
}
