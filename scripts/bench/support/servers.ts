import { randomUUID } from 'node:crypto'
import { join } from 'node:path'
import { build } from 'esbuild'
import type { ManagedProcess } from '../../harness/child.ts'
import { Dsh } from '../../harness/dsh.ts'
import type { Model } from '../../harness/model.ts'
import { startStack, type Stack, type StackOptions } from '../../harness/stack.ts'
import { findFreePort, removeDirectory, createScratchDirectory, writeFiles } from '../../harness/system.ts'
import { retryAction, range } from './measure.ts'
import type { ModelThread } from './model.ts'
import { Probe } from './probe.ts'

/** A server under test, with its own dsh process. */
export interface BenchServer extends AsyncDisposable {
  probe: Probe
  dsh: Dsh
  /** The process that serves MCP requests. */
  server: ManagedProcess
  createDirectory: () => string
  /** Starts the stopped dsh and waits until it is ready. */
  startDsh(): Promise<void>
}

export type Sidecar = BenchServer & { stack: Stack }

/** If `model` is omitted, dsh uses the stack's model, which runs in this thread. */
export async function startSidecar(model?: ModelThread, options: StackOptions = {}): Promise<Sidecar> {
  const stack = await startStack({ record: false, ...options, dsh: { ...options.dsh, env: model?.env } })
  await stack.client.close()
  const probe = await new Probe(stack.endpoint, stack.token).connect()
  return {
    stack,
    probe,
    dsh: stack.dsh,
    server: stack.daemon,
    createDirectory: () => stack.createDirectory(),
    async startDsh() {
      await stack.dsh.launch()
      await retryAction(() => requireReady(stack.endpoint), 20)
    },
    async [Symbol.asyncDispose]() {
      await probe[Symbol.asyncDispose]()
      await stack.close()
    },
  }
}

export async function requireReady(endpoint: string): Promise<void> {
  const response = await fetch(new URL('/readyz', endpoint))
  if (!response.ok) throw new Error(`dsh is not attached: ${await response.text()}`)
}

/** Starts the same dsh and profile, with the bundled baseline instead of the sidecar plugin. */
async function startBaseline(model: ModelThread, web?: boolean): Promise<BenchServer> {
  const base = createScratchDirectory()
  const plugin = join(base, 'baseline.mjs')
  const config = { port: await findFreePort(), token: randomUUID() }
  await build({
    entryPoints: [join(import.meta.dirname, '../baseline/plugin.ts')],
    outfile: plugin,
    bundle: true,
    platform: 'node',
    format: 'esm',
  })
  const dsh = new Dsh({
    home: join(base, 'home'),
    model: { env: model.env } as Model,
    web,
    patch: [{ id: 'sidecar', disabled: true }, { insert: [{ id: 'baseline', name: plugin, config }] }],
  })
  const probe = new Probe(`http://127.0.0.1:${config.port}/mcp`, config.token)
  const server: BenchServer = {
    probe,
    dsh,
    server: dsh,
    createDirectory: () => writeFiles(join(base, 'work', randomUUID()), {}),
    async startDsh() {
      await dsh.launch()
      await probe.connectWhenListening()
    },
    async [Symbol.asyncDispose]() {
      await probe[Symbol.asyncDispose]()
      await dsh.stop()
      removeDirectory(base)
    },
  }
  await server.startDsh()
  return server
}

interface Pair<T> {
  sidecar: T
  baseline: T
}

export async function startServers(
  model: ModelThread,
  { web, ...options }: Omit<StackOptions, 'dsh'> & { web?: boolean } = {},
): Promise<{ sidecar: Sidecar; baseline: BenchServer } & AsyncDisposable> {
  await using resources = new AsyncDisposableStack()
  const servers = {
    sidecar: resources.use(await startSidecar(model, { ...options, dsh: { web } })),
    baseline: resources.use(await startBaseline(model, web)),
  }
  const ownedResources = resources.move()
  return { ...servers, [Symbol.asyncDispose]: () => ownedResources.disposeAsync() }
}

/** Alternates the order of the servers, so that both see the same machine load. Discards one warm-up round. */
export async function measureRounds<Subject, T>(
  roundCount: number,
  servers: Pair<Subject>,
  measure: (server: Subject) => Promise<T>,
): Promise<Pair<T[]>> {
  const results: Pair<T[]> = { sidecar: [], baseline: [] }
  for (const round of range(roundCount + 1)) {
    for (const name of round % 2 ? (['sidecar', 'baseline'] as const) : (['baseline', 'sidecar'] as const)) {
      const result = await measure(servers[name])
      if (round > 0) results[name].push(result)
    }
  }
  return results
}

export function mapPair<T>({ sidecar, baseline }: Pair<T[]>, selectValue: (round: T) => number) {
  return { sidecar: sidecar.map(selectValue), baseline: baseline.map(selectValue) }
}
