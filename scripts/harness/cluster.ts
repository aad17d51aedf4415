import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { ManagedProcess } from './child.ts'
import { TestClient, type ClientOptions } from './client.ts'
import { Model } from './model.ts'
import { buildNginxLaunch } from './nginx.ts'
import { Postgres } from './postgres.ts'
import { Stack, type StackOptions } from './stack.ts'
import {
  createScratchDirectory,
  findFreePort,
  git,
  initRepo,
  removeDirectory,
  waitUntil,
  writeFiles,
  type Files,
} from './system.ts'

/** The minimum of `clusterNodeTimeoutMs`. */
export const NODE_TIMEOUT_MS = 10_000

export interface ClusterOptions extends Pick<StackOptions, 'config' | 'record'> {
  nodeNames?: string[]
}

/** PostgreSQL, nodes that each have a daemon and a real dsh, one scripted model, and nginx in front. */
export class TestCluster {
  readonly postgres = new Postgres()
  readonly model: Model
  readonly nodes = new Map<string, Stack>()
  /** Has the remote repositories, and a root that every node has. */
  readonly base = createScratchDirectory()
  readonly commonRoot = writeFiles(join(this.base, 'common'), {})
  databaseUrl = ''
  /** The load balancer's MCP endpoint. */
  endpoint = ''
  readonly #options: ClusterOptions
  readonly #nginx = new ManagedProcess('nginx')
  readonly #clients: TestClient[] = []
  #remoteCount = 0

  constructor(options: ClusterOptions = {}) {
    this.#options = options
    this.model = new Model({ record: options.record })
  }

  async start(): Promise<this> {
    await Promise.all([this.postgres.start(), this.model.start()])
    this.databaseUrl = await this.postgres.createDatabase()
    const { nodeNames = ['a', 'b', 'c'] } = this.#options
    const nodes = await Promise.all(nodeNames.map((name) => this.createNode(name).start()))
    await this.#startLoadBalancer(nodes)
    await this.connect(nodes[0]?.token ?? '')
    await this.waitUntilReady()
    return this
  }

  async close(): Promise<void> {
    await Promise.all(this.#clients.map((client) => client.close()))
    await Promise.all([this.#nginx.stop(), ...this.nodes.values().map((node) => node.close())])
    await Promise.all([this.postgres.close(), this.model.close()])
    removeDirectory(this.base)
  }

  /** Connected through the load balancer, with the first node's token. */
  get client(): TestClient {
    return this.#clients[0] as TestClient
  }

  get logs(): string {
    return [...this.nodes]
      .map(([name, { daemon }]) => `--- ${name} ---\n${daemon.log.slice(-6000)}`)
      .join('\n')
  }

  readonly call: TestClient['call'] = (...args) => this.client.call(...args)
  readonly callError: TestClient['callError'] = (...args) => this.client.callError(...args)

  /** The node is not started, and is not behind the load balancer. */
  createNode(name: string, config: object = {}): Stack {
    const node = new Stack({ model: this.model, tokenName: `token-${name}` })
    node.daemon.configure({
      workspaceRoots: [node.root, this.commonRoot],
      allowedRepositories: [`file://${this.base}/remotes/*`],
      clusterDatabaseUrl: this.databaseUrl,
      clusterNodeName: name,
      clusterNodeTimeoutMs: NODE_TIMEOUT_MS,
      ...this.#options.config,
      ...config,
    })
    this.nodes.set(name, node)
    return node
  }

  getNode(name: string): Stack {
    const node = this.nodes.get(name)
    if (!node) throw new Error(`The cluster has no node ${name}`)
    return node
  }

  async connect(token: string, options?: ClientOptions): Promise<TestClient> {
    const client = new TestClient(this.endpoint, token, options)
    this.#clients.push(client)
    return client.connect()
  }

  /** Creates a bare repository that every node may use. */
  createRemote(files: Files = { 'a.txt': '1\n' }) {
    const name = `app-${++this.#remoteCount}`
    const directory = join(this.base, 'remotes', `${name}.git`)
    git(initRepo(writeFiles(join(this.base, name), files)), 'clone', '--quiet', '--bare', '.', directory)
    return { repository: `file://${directory}`, runGit: (...args: string[]) => git(directory, ...args) }
  }

  /** Waits until each running node sees the others as ready. */
  async waitUntilReady(): Promise<void> {
    const runningNodes = [...this.nodes].filter(([, node]) => node.daemon.isRunning)
    for (const [name, node] of runningNodes)
      await waitUntil(async () => {
        const { cluster } = await node.call('dsh_status')
        const states = new Map(
          (cluster.nodes as { name: string; state: string }[]).map((row) => [row.name, row.state]),
        )
        return runningNodes.every(([otherName]) => states.get(otherName) === 'ready')
      }, `node ${name} to see every node as ready`)
  }

  /** Uses the shipped config, without TLS, and strips its path prefix. */
  async #startLoadBalancer(nodes: Stack[]): Promise<void> {
    const [directory, port] = [writeFiles(join(this.base, 'nginx'), {}), await findFreePort()]
    const servers = nodes.map(({ endpoint }) => `server ${new URL(endpoint).host};`).join(' ')
    const siteConfig = readFileSync(getPackagePath('deploy/nginx.conf'), 'utf8')
      .replace('server 127.0.0.1:8090;', servers)
      .replace('http://dsh_sidecar;', 'http://dsh_sidecar/;')
      .replace(/listen 443 ssl.*/, `listen 127.0.0.1:${port};`)
      .replace(/^\s*ssl_.*$/gm, '')
    const { args, config } = buildNginxLaunch(directory, siteConfig)
    writeFiles(directory, { config })
    this.#nginx.spawn({
      command: 'nginx',
      args,
      cwd: directory,
      env: { PATH: `${process.env.PATH}:/usr/sbin` },
    })
    this.endpoint = `http://127.0.0.1:${port}/dsh/mcp`
    await this.#nginx.waitUntil(() => fetch(this.endpoint).catch(() => false), 'it responded')
  }
}
