// A denied access looks like an ordinary error. These hints name the setting that would allow it.
import { existsSync } from 'node:fs'
import { resolve } from 'node:path'
import { readSmallFile } from '../../shared/files.ts'
import { isInsideAny } from '../../shared/paths.ts'
import type { SandboxPath } from './mount-table.ts'
import type { Sandbox } from './sandbox.ts'

const SCANNED_CHARS = 16_000
const MAX_PATH_CHARS = 80

const READ_ERROR = /no such file or directory|\bENOENT\b|": not found|does not exist/i
const WRITE_ERROR = /read-only file system|\bEROFS\b|file access denied under/i
const GIT_WRITE_ERROR = /(could not (write|lock) config file|\.git\/(hooks|config)).*(busy|read-only)/i
const CONNECT_ERROR =
  /refused|connect EACCES|(failed|unable|could ?n.?t) (to )?connect|\/dev\/tcp|\[exit code: 7\]/i
const NETWORK_ERROR =
  /could not resolve|name resolution|EAI_AGAIN|ENOTFOUND|ENETUNREACH|network is unreachable/i
const VARIABLE_ERROR = /unbound|not set|KeyError|undefined|not defined|missing|required/i
const AUTHENTICATION_ERROR = /\b(E401|ENEEDAUTH|ERR_PNPM_FETCH_401|401 Client Error)/
const ABSOLUTE_PATH = /(?<=^|[\s'"`‘(=])\/[^\s'"`’:,)]+/g
const PORT = /(?:[:/,]|\bport[ =]"?) ?(\d{2,5})\b/g

/** Hints by their topic. A result shows one hint for each topic. */
export type Hints = Map<string, string>
type Hint = [topic: string, text: string]

const GIT_HINT: Hint = [
  'git',
  "git hooks and git config are read-only in the user's repositories; isolate: true gives a clone",
]

/** Finds errors in the output of a failed command or tool that the sandbox may have caused. */
export function findDenialHints(sandbox: Sandbox, output: string, command = ''): Hints {
  const lines = output.slice(-SCANNED_CHARS).split('\n')
  const hints = lines.flatMap((line) => [
    ...findPathHints(sandbox, line),
    ...findNetworkHints(sandbox, line, command),
    ...findEnvironmentHints(sandbox, line),
  ])
  return mergeHints(new Map(), hints)
}

/** Keeps the first hint of each topic. */
export function mergeHints(target: Hints, hints: Iterable<Hint>): Hints {
  for (const [topic, text] of hints) if (!target.has(topic)) target.set(topic, text)
  return target
}

function findPathHints(sandbox: Sandbox, line: string): Hint[] {
  if (GIT_WRITE_ERROR.test(line) && sandbox.mode !== 'read-only') return [GIT_HINT]
  if (line.startsWith('fatal: not a git repository') && sandbox.policy.hiddenRepository)
    return [createReadHint(sandbox.policy.hiddenRepository)]
  const isWrite = WRITE_ERROR.test(line)
  if (!isWrite && !READ_ERROR.test(line)) return []
  if (isWrite && sandbox.mode === 'read-only')
    return [['write', 'the task is read-only; the argument sandbox: workspace-write allows writes']]
  // The last path is the object of the error. An earlier one names the executable that reports it.
  const lastPath = line.match(ABSOLUTE_PATH)?.at(-1)
  if (lastPath === undefined) {
    const isReportedByDsh = line.includes('[sandbox:')
    return isWrite && !isReportedByDsh ? [createWriteHint('outside the working directory')] : []
  }
  const location = sandbox.mountTable.resolve(resolve(lastPath))
  if (isWrite) return [location.mount?.kind === 'write' ? GIT_HINT : createWriteHint(location.path)]
  return mayBeHidden(sandbox, location) ? [createReadHint(location.path)] : []
}

function createReadHint(path: string): Hint {
  return ['read', `reading ${path.slice(-MAX_PATH_CHARS)} on the host needs sandboxReadPaths in config.yml`]
}

function createWriteHint(path: string): Hint {
  return ['write', `writing ${path.slice(-MAX_PATH_CHARS)} needs sandboxWritePaths in config.yml`]
}

/** A hint reveals nothing of the host's files but the top-level directories and the world-readable temporary ones. */
function mayBeHidden({ policy }: Sandbox, { path, mount }: SandboxPath): boolean {
  if (mount?.kind === 'private') return mount.target === policy.environment.HOME || existsSync(path)
  return (
    mount === undefined && !isInsideAny(path, ['/proc', '/dev']) && existsSync(path.split('/', 2).join('/'))
  )
}

function findNetworkHints({ policy: { network } }: Sandbox, line: string, command: string): Hint[] {
  if (network.mode === 'none' && NETWORK_ERROR.test(line))
    return [['network', 'network access needs sandboxNetwork: outbound in config.yml']]
  if (network.mode === 'host' || !CONNECT_ERROR.test(line)) return []
  return [...new Set([...`${line} ${command}`.matchAll(PORT)].map(([, port]) => Number(port)))]
    .filter((port) => !network.hostPorts.includes(port) && isHostListening(port))
    .map((port) => [
      'port',
      `connecting to port ${port} of the host needs sandboxHostPorts: [${port}] in config.yml`,
    ])
}

function isHostListening(port: number): boolean {
  const hexPort = port.toString(16).toUpperCase().padStart(4, '0')
  // 0A is the state LISTEN.
  const listener = new RegExp(`^\\s*\\d+: \\w+:${hexPort} \\S+ 0A `, 'm')
  return ['tcp', 'tcp6'].some((table) => listener.test(readSmallFile(`/proc/net/${table}`) ?? ''))
}

function findEnvironmentHints({ policy }: Sandbox, line: string): Hint[] {
  if (AUTHENTICATION_ERROR.test(line))
    return [['credentials', "a registry's credentials need sandboxSetupEnv or sandboxEnv in config.yml"]]
  if (!VARIABLE_ERROR.test(line)) return []
  const isWithheld = (name: string) =>
    name in process.env && !(name in policy.environment) && !policy.inheritedVariables.includes(name)
  return (line.match(/\b[A-Z][A-Z\d]*_[A-Z\d_]+\b/g) ?? [])
    .filter(isWithheld)
    .map((name) => ['variable', `the variable ${name} needs sandboxEnv: [${name}] in config.yml`])
}
