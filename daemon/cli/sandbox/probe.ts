import { spawnSync } from 'node:child_process'
import { closeSync, openSync } from 'node:fs'
import { readSmallFile } from '../../../shared/files.ts'
import { SandboxExecutable } from '../../../shared/sandbox.ts'
import { getErrno, type AppError } from '../../../shared/errors.ts'
import type { Config } from '../../config/schema.ts'
import { findExecutable, findExecutables } from '../../sandbox/executables.ts'
import { needsUserspaceNetwork } from '../../sandbox/network.ts'
import { createErrorWithFix } from '../../utils/errors.ts'

const PROBE_TIMEOUT_MS = 20_000
const WEAKER_BACKEND = 'set `sandboxBackend: dsh` in config.yml, which lets agents read all of your files'

export const DEBIAN_PACKAGES: Record<SandboxExecutable, string> = {
  bash: 'bash',
  bwrap: 'bubblewrap',
  ip: 'iproute2',
  mount: 'mount',
  nsenter: 'util-linux',
  setpriv: 'util-linux',
  slirp4netns: 'slirp4netns',
  unshare: 'util-linux',
}

/** Kernel settings that forbid user namespaces, with the value that allows them. */
const NAMESPACE_SETTINGS = [
  { name: 'kernel.apparmor_restrict_unprivileged_userns', forbidding: '1', allowing: '0' },
  { name: 'kernel.unprivileged_userns_clone', forbidding: '0', allowing: '1' },
  { name: 'user.max_user_namespaces', forbidding: '0', allowing: '15000' },
]

const runProbe = (executable: string, args: string[], input = '') =>
  spawnSync(executable, args, { input, encoding: 'utf8', timeout: PROBE_TIMEOUT_MS, cwd: '/', env: {} })

/** Lists the executables that `config` needs and that are absent or, in bubblewrap's case, older than 0.10. */
export function findMissingExecutables(config: Config): SandboxExecutable[] {
  return SandboxExecutable.options.filter((name) => {
    if ((name === 'ip' || name === 'slirp4netns') && !needsUserspaceNetwork(config)) return false
    const path = findExecutable(name)
    // Distributions have backported this option to older versions.
    return !path || (name === 'bwrap' && !runProbe(path, ['--help']).stdout?.includes('--bind-fd'))
  })
}

/** Tries what a sandbox needs of this machine, as this user. Returns undefined if all of it works. */
export function findSandboxProblem(config: Config): AppError | undefined {
  if (process.platform !== 'linux')
    return createErrorWithFix(
      'The sandbox needs Linux.',
      `Run the sidecar in a Linux VM, or ${WEAKER_BACKEND}.`,
    )
  const missing = findMissingExecutables(config)
  if (missing.length > 0) {
    const packages = [...new Set(missing.map((name) => DEBIAN_PACKAGES[name]))].join(' ')
    return createErrorWithFix(
      `The sandbox needs ${missing.map((name) => (name === 'bwrap' ? 'bwrap 0.10 or later' : name)).join(', ')}.`,
      `Run: sudo apt-get install ${packages} (or your distribution's equivalent).`,
    )
  }
  return findNamespaceProblem() ?? (needsUserspaceNetwork(config) ? findNetworkProblem() : undefined)
}

function findNamespaceProblem(): AppError | undefined {
  const { unshare, bwrap, bash } = findExecutables()
  const { status, stderr } = runProbe(
    unshare,
    [
      ['--user', '--map-root-user', bwrap, '--unshare-user', '--disable-userns', '--unshare-pid'],
      ['--ro-bind', '/', '/', '--proc', '/proc', '--dev', '/dev', bash, '--norc', '-c', ':'],
    ].flat(),
  )
  if (status === 0) return undefined
  const setting = NAMESPACE_SETTINGS.find(
    ({ name, forbidding }) => readSmallFile(`/proc/sys/${name.replace('.', '/')}`)?.trim() === forbidding,
  )
  const fix = setting
    ? `Run: echo ${setting.name}=${setting.allowing} | sudo tee /etc/sysctl.d/60-dsh-sidecar.conf && sudo sysctl --system`
    : 'In Docker, add: --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined --device /dev/net/tun'
  return createErrorWithFix(
    `The kernel does not let this user create the sandbox's namespaces (${stderr?.trim()}).`,
    `${fix}. Otherwise ${WEAKER_BACKEND}.`,
  )
}

function findNetworkProblem(): AppError | undefined {
  const alternative = 'Otherwise set sandboxNetwork to `none` or `host` in config.yml.'
  try {
    closeSync(openSync('/dev/net/tun', 'r+'))
  } catch (error) {
    const fix =
      getErrno(error) === 'EACCES'
        ? 'Run: sudo chmod 0666 /dev/net/tun'
        : 'Run: sudo modprobe tun (in Docker, add --device /dev/net/tun)'
    return createErrorWithFix(
      `The sandbox's network cannot open /dev/net/tun (${getErrno(error)}).`,
      `${fix}. ${alternative}`,
    )
  }
  const { unshare, ip } = findExecutables()
  const rules =
    'rule add ipproto tcp dport 1 prohibit\nxfrm policy add dst 224.0.0.0/3 dir out action block\n'
  const { status, stderr } = runProbe(
    unshare,
    ['--user', '--map-root-user', '--net', ip, '-batch', '-'],
    rules,
  )
  if (status === 0) return undefined
  return createErrorWithFix(
    `The kernel rejects the sandbox's routing rules (${stderr?.trim().split('\n')[0]}).`,
    `They need Linux 4.17 or later. Run: sudo modprobe xfrm_user. ${alternative}`,
  )
}
