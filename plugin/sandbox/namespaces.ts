import { spawn, type ChildProcess, type StdioOptions } from 'node:child_process'
import { once } from 'node:events'
import type { Duplex } from 'node:stream'
import { json } from 'node:stream/consumers'
import { setTimeout as delay } from 'node:timers/promises'
import type { SandboxPolicy } from '../../shared/sandbox.ts'
import { MountArguments } from './bubblewrap.ts'
import type { MountTable } from './mount-table.ts'

const INFO_DESCRIPTOR = 3
const NETWORK_DESCRIPTOR = 4
const FIRST_MOUNT_DESCRIPTOR = 5
const START_TIMEOUT_MS = 30_000
/** A process in uninterruptible sleep cannot be waited for, and runs no more of its own code. */
const STOP_TIMEOUT_MS = 5000
/** RLIMIT_NPROC counts threads. It only bounds a fork bomb until the resource monitor's next sample. */
const THREADS_PER_PROCESS = 4
const SPARE_THREAD_COUNT = 1024

/** Runs in the outer user namespace, where it may configure the network. Arguments: `ip`, its input, a command. */
const NETWORK_SCRIPT = `set -e
echo >&${NETWORK_DESCRIPTOR}
for setting in all/route_localnet=1 all/accept_local=1 all/rp_filter=0 default/rp_filter=0; do
  echo "\${setting#*=}" >"/proc/sys/net/ipv4/conf/\${setting%=*}"
done
"$1" -batch - <<<"$2"
exec "\${@:3}"`

/** PID 1. It closes inherited descriptors, which lead to host directories, and exits when dsh does. */
const INIT_SCRIPT = `for path in /proc/self/fd/*; do
  descriptor=\${path##*/}
  ((descriptor < 3)) || exec {descriptor}>&-
done
echo
read -r`

/** Arguments: the thread limit, the working directory, a command. The OOM killer selects these processes first. */
const ENTRY_SCRIPT =
  'echo 1000 >/proc/self/oom_score_adj; ulimit -u "$1" 2>/dev/null; cd -- "$2" && exec "${@:3}"'

const getPipe = (child: ChildProcess, descriptor: number) => child.stdio[descriptor] as Duplex

/**
 * The namespaces of one running sandbox. An outer user namespace owns the network, so that nothing in the
 * inner one, which bubblewrap creates with the mounts and the PID namespace, can change its routing rules.
 */
export class Namespaces {
  /** Resolves with the cause when a process that the sandbox depends on exits. */
  readonly exited: Promise<string>
  readonly #exit = Promise.withResolvers<string>()
  readonly #policy: SandboxPolicy
  readonly #children: ChildProcess[] = []
  #initPid: number | undefined

  constructor(policy: SandboxPolicy) {
    this.#policy = policy
    this.exited = this.#exit.promise
    void this.exited.then(() => (this.#initPid = undefined))
  }

  /** The sandbox's root directory as seen from the host. Undefined unless the sandbox is running. */
  get rootPath(): string | undefined {
    return this.#initPid === undefined ? undefined : `/proc/${this.#initPid}/root`
  }

  async start(table: MountTable): Promise<void> {
    const timer = setTimeout(
      () => this.#exit.resolve(`timeout after ${START_TIMEOUT_MS} ms`),
      START_TIMEOUT_MS,
    )
    try {
      const result = await Promise.race([this.#launch(table), this.exited])
      if (typeof result === 'string') throw new Error(result)
      this.#initPid = result
    } catch (error) {
      await this.stop()
      throw error
    } finally {
      clearTimeout(timer)
    }
  }

  /** Returns the command line that runs `argv` in the sandbox, without capabilities. */
  wrapCommand(argv: string[], workdir: string): string[] {
    const { executables, maxProcessCount } = this.#policy
    const threadLimit = maxProcessCount * THREADS_PER_PROCESS + SPARE_THREAD_COUNT
    // Any other user loses all capabilities at execve, and may not change the bounding set.
    const rootFlags = process.getuid?.() === 0 ? ['--bounding-set=-all', '--inh-caps=-all'] : []
    return [
      ...this.#buildEnterCommand('--user', '--mount', '--pid', '--ipc'),
      [executables.setpriv, '--no-new-privs', ...rootFlags],
      [executables.bash, '--norc', '-c', ENTRY_SCRIPT, 'sandbox', String(threadLimit), workdir],
      ...argv,
    ].flat()
  }

  /** Returns the command line that binds `source` read-only onto `target` in the running sandbox. */
  buildMountCommand(source: string, target: string): string[] {
    const { mount } = this.#policy.executables
    return [...this.#buildEnterCommand('--mount', '--pid'), mount, '-n', '--bind', '-o', 'ro', source, target]
  }

  /** Kills every process in the sandbox: the kernel does so when PID 1 dies, before it reports that exit. */
  async stop(): Promise<void> {
    const [bubblewrap, ...helpers] = this.#children
    const isRunning =
      bubblewrap?.pid !== undefined && bubblewrap.exitCode === null && bubblewrap.signalCode === null
    const exit = isRunning && once(bubblewrap, 'exit')
    try {
      if (this.#initPid === undefined) bubblewrap?.kill('SIGKILL')
      else process.kill(this.#initPid, 'SIGKILL')
    } catch {
      // PID 1 has exited already.
    }
    this.#initPid = undefined
    for (const helper of helpers) helper.kill('SIGKILL')
    await Promise.race([exit, delay(STOP_TIMEOUT_MS, undefined, { ref: false })])
  }

  #buildEnterCommand(...namespaceFlags: string[]): string[] {
    if (this.#initPid === undefined) throw new Error('The sandbox is not running.')
    const { executables, network } = this.#policy
    const nsenter = [executables.nsenter, '--preserve-credentials']
    const outer = [`--target=${this.#children[0]?.pid}`, '--user', ...(network.routing ? ['--net'] : [])]
    const inner = [
      `--target=${this.#initPid}`,
      ...namespaceFlags,
      ...(this.#hasLoopbackOnly ? ['--net'] : []),
    ]
    return [...nsenter, ...outer, ...nsenter, ...inner]
  }

  get #hasLoopbackOnly(): boolean {
    return this.#policy.network.mode === 'none' && !this.#policy.network.routing
  }

  /** Resolves with the host PID of the sandbox's PID 1. After a failure it stays pending, and `exited` resolves. */
  async #launch(table: MountTable): Promise<number> {
    const { routing } = this.#policy.network
    const bubblewrap = this.#spawnBubblewrap(table)
    const [info] = await Promise.all([
      json(getPipe(bubblewrap, INFO_DESCRIPTOR)).catch(() => new Promise(() => {})),
      once(getPipe(bubblewrap, 1), 'data'),
      routing && this.#startNetwork(bubblewrap, routing.subnet),
    ])
    return (info as { 'child-pid': number })['child-pid']
  }

  #spawnBubblewrap(table: MountTable): ChildProcess {
    const { executables, maxMemoryBytes, network } = this.#policy
    const networkSetup = [
      '--net',
      executables.bash,
      '--norc',
      '-c',
      NETWORK_SCRIPT,
      'network',
      executables.ip,
    ]
    using mounts = new MountArguments(FIRST_MOUNT_DESCRIPTOR)
    mounts.addMounts(table, maxMemoryBytes)
    const args = [
      ['--user', '--map-root-user'],
      network.routing ? [...networkSetup, network.routing.rules.join('\n')] : [],
      [executables.bwrap, '--unshare-user', '--disable-userns', '--cap-drop', 'ALL'],
      ['--uid', String(process.getuid?.()), '--gid', String(process.getgid?.())],
      ['--unshare-pid', '--as-pid-1', '--unshare-ipc', ...(this.#hasLoopbackOnly ? ['--unshare-net'] : [])],
      ['--die-with-parent', '--info-fd', String(INFO_DESCRIPTOR), ...mounts.args],
      [executables.bash, '--norc', '-c', INIT_SCRIPT],
    ].flat()
    const pipes = Array.from({ length: FIRST_MOUNT_DESCRIPTOR }, () => 'pipe' as const)
    return this.#spawnChild(executables.unshare, args, [
      ...pipes,
      ...mounts.handles.map(({ descriptor }) => descriptor),
    ])
  }

  async #startNetwork(bubblewrap: ChildProcess, subnet: string): Promise<void> {
    await once(getPipe(bubblewrap, NETWORK_DESCRIPTOR), 'data')
    const args = [
      ['--configure', '--mtu=65520', `--cidr=${subnet}`, '--disable-host-loopback', '--disable-dns'],
      ['--enable-sandbox', '--enable-seccomp', '--ready-fd=3', '--exit-fd=4', String(bubblewrap.pid), 'tap0'],
    ].flat()
    const stdio: StdioOptions = ['ignore', 'ignore', 'pipe', 'pipe', 'pipe']
    await once(getPipe(this.#spawnChild(this.#policy.executables.slirp4netns, args, stdio), 3), 'data')
  }

  #spawnChild(executable: string, args: string[], stdio: StdioOptions): ChildProcess {
    const child = spawn(executable, args, { stdio, cwd: '/', env: {}, detached: true })
    this.#children.push(child)
    let stderr = ''
    child.stderr?.setEncoding('utf8').on('data', (text: string) => (stderr = (stderr + text).slice(-1000)))
    for (const pipe of child.stdio) pipe?.on('error', () => {})
    child.on('error', (error) => this.#exit.resolve(error.message))
    child.on('close', (code, signal) =>
      this.#exit.resolve(stderr.trim() || `${executable} exited with ${code ?? signal}`),
    )
    return child
  }
}
