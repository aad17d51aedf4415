import { execFile, execFileSync } from 'node:child_process'
import { hash, randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { globSync } from 'node:fs'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { join } from 'node:path'
import { promisify } from 'node:util'
import {
  createScratchDirectory,
  getCleanEnv,
  git,
  removeDirectory,
  waitUntil,
  writeFiles,
} from '../../harness/system.ts'
import { range, timeAction } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import { expectSpeedup, type Comparison } from '../support/report.ts'
import { createSourceFiles } from '../support/seed.ts'
import { measureRounds, startSidecar } from '../support/servers.ts'

/** 15,000 files and 120 MB, which is common for the dependencies of a web application. */
const PACKAGE_COUNT = 300
const FILES_PER_PACKAGE = 50
const FILE_BYTES = 8000
const SETUP = 'npm ci --prefer-offline --no-audit --no-fund'

function createArchive(name: string): Buffer {
  const createContent = () => `// ${randomBytes(FILE_BYTES / 8).toString('hex')}\n`.repeat(4)
  const files = range(FILES_PER_PACKAGE - 1).map((index) => [
    `package/lib/${index % 5}/${index}.js`,
    createContent(),
  ])
  const manifest = JSON.stringify({ name, version: '1.0.0' })
  const directory = writeFiles(createScratchDirectory(), {
    ...Object.fromEntries(files),
    'package/package.json': manifest,
  })
  const archive = execFileSync('tar', ['-czf', '-', '-C', directory, 'package'])
  removeDirectory(directory)
  return archive
}

function createManifests(archives: Map<string, Buffer>, port: number) {
  const dependencies = Object.fromEntries([...archives.keys()].map((name) => [name, '1.0.0']))
  const packages = [...archives].map(([name, archive]) => [
    `node_modules/${name}`,
    {
      version: '1.0.0',
      resolved: `http://127.0.0.1:${port}/${name}`,
      integrity: `sha512-${hash('sha512', archive, 'base64')}`,
    },
  ])
  return {
    '.gitignore': 'node_modules\n',
    'package.json': JSON.stringify({ name: 'app', dependencies }),
    'package-lock.json': JSON.stringify({
      name: 'app',
      lockfileVersion: 3,
      packages: { '': { dependencies }, ...Object.fromEntries(packages) },
    }),
  }
}

/** Times a whole isolated task whose agent answers immediately. The warm-up round fills the caches of both sides. */
export async function benchmarkClone(model: ModelThread): Promise<Comparison[]> {
  const archives = new Map(
    range(PACKAGE_COUNT).map((index) => [`package-${index}`, createArchive(`package-${index}`)]),
  )
  await using registry = createServer(({ url = '' }, response) => response.end(archives.get(url.slice(1))))
  await once(registry.listen(0, '127.0.0.1'), 'listening')
  const { port } = registry.address() as AddressInfo
  await using sidecar = await startSidecar(model, {
    config: { sandboxHostPorts: [port], maxConcurrent: 8, maxClones: 100 },
  })
  const { stack, probe } = sidecar
  const cwd = stack.createRepository({ ...createSourceFiles(1000), ...createManifests(archives, port) })
  git(cwd, 'gc', '--quiet')

  const worktreeOrigin = join(stack.base, 'origin')
  git(cwd, 'clone', '--quiet', '.', worktreeOrigin)
  const env = { ...getCleanEnv(), npm_config_cache: join(stack.base, 'npm-cache') }
  const createWorktree = () => {
    const path = join(stack.base, `worktree-${randomBytes(4).toString('hex')}`)
    const script = `flock . git worktree add --quiet --detach "$0" && cd "$0" && ${SETUP}`
    return promisify(execFile)('sh', ['-c', script, path], { cwd: worktreeOrigin, env })
  }
  const createClone = () => probe.runTask({ task: 'Say hello.', cwd, isolate: true, setup: SETUP })
  const compareSetups = (roundCount: number, concurrency: number) =>
    measureRounds<() => Promise<unknown>, number>(
      roundCount,
      { sidecar: createClone, baseline: createWorktree },
      async (create) => {
        const durationMs = await timeAction(() => Promise.all(range(concurrency).map(create)))
        // The copy for the next clone is made while the agent works, and must not slow the next measurement.
        if (create === createClone)
          await waitUntil(
            () => globSync('workspace/dependencies/*/prefetched', { cwd: stack.home }).length > 0,
          )
        return durationMs
      },
    )
  const name = 'Isolated clone with 15,000 dependency files, against `git worktree add` and `npm ci`'
  return [
    { name, unit: ' ms', ...(await compareSetups(5, 1)), target: expectSpeedup(10) },
    { name: 'The same, 8 at a time', unit: ' ms', ...(await compareSetups(1, 8)), target: expectSpeedup(4) },
  ]
}
