// Checks of the executables and files that the sidecar requires.
import { spawnSync } from 'node:child_process'
import { accessSync, constants, existsSync, globSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { expandPath } from '../../../shared/home.ts'
import { isInside } from '../../../shared/paths.ts'
import { resolveRealPath } from '../../auth/directory-resolver.ts'
import { coversHostname, getDirectEndpoint, OriginPolicy } from '../../http/origin-policy.ts'
import { parseCertificate, loadTls } from '../../http/tls.ts'
import { validateSandboxConfig } from '../../sandbox/config-checks.ts'
import { getInstallDirectory } from '../../runtime/install.ts'
import { findSandboxProblem } from '../sandbox/probe.ts'
import { createFailure, createNote, createPass, createWarning, type CheckContext } from './finding.ts'

/** Required by `GIT_CONFIG_GLOBAL`. */
const MIN_GIT_VERSION = '2.32'
const EXPIRY_WARNING_DAYS = 14

const runCommand = (command: string, ...args: string[]) =>
  spawnSync(command, args, { encoding: 'utf8', timeout: 5000, cwd: '/' })

export function checkGit() {
  const version = /\d+\.\d+\S*/.exec(runCommand('git', '--version').stdout ?? '')?.[0]
  if (version && version.localeCompare(MIN_GIT_VERSION, 'en', { numeric: true }) >= 0)
    return createPass(version)
  const problem = version ? `git ${version} is too old` : 'git is not on PATH'
  return createFailure(
    `${problem}, so changes cannot be measured or isolated.`,
    `Install git ${MIN_GIT_VERSION} or later.`,
  )
}

export function checkSandbox({ config, home }: CheckContext) {
  validateSandboxConfig(config, home)
  if (config.sandboxBackend === 'dsh') return checkDshSandbox()
  const problem = findSandboxProblem(config)
  if (problem) throw problem
  return createPass(`Namespaces work, with sandboxNetwork: ${config.sandboxNetwork}.`)
}

/** Probes dsh's sandbox backends in the order that dsh uses. */
function checkDshSandbox() {
  const canRun = (command: string, ...args: string[]) => runCommand(command, ...args).status === 0
  if (process.platform === 'darwin' && canRun('sandbox-exec', '-p', '(version 1)(allow default)', 'true'))
    return createPass('Seatbelt works.')
  if (canRun('bwrap', '--ro-bind', '/', '/', '--dev', '/dev', '--proc', '/proc', 'true'))
    return createPass('bubblewrap works.')
  const fix = 'Install bubblewrap, and allow unprivileged user namespaces.'
  const [landlock] = globSync('node_modules/.pnpm/*landlock-run-*/node_modules/*/*/bin/landlock-run', {
    cwd: getInstallDirectory(),
  })
  if (!landlock)
    return createWarning('bubblewrap does not work. dsh will try Landlock, which needs Linux 5.13.', fix)
  if (canRun(join(getInstallDirectory(), landlock), '--probe'))
    return createNote('Landlock works. Under it, agents can also write the shared /tmp.', fix)
  return createFailure('Neither bubblewrap nor Landlock works, so agents cannot run commands.', fix)
}

export function checkRoots({ home, config, status }: CheckContext) {
  const roots = status?.config.workspaceRoots ?? config.workspaceRoots
  if (roots.length === 0)
    return createPass(`${expandPath('~/dsh-work')}, the default, is created at startup.`)
  return roots.map((root) => {
    if (!existsSync(root) || !statSync(root).isDirectory())
      return createFailure(`${root} is not a directory.`, 'Create it, or remove it from workspaceRoots.')
    if (isInside(resolveRealPath(root), resolveRealPath(home)))
      return createFailure(
        `${root} is inside the sidecar's home, where no agent may work.`,
        'Set workspaceRoots to another directory.',
      )
    try {
      accessSync(root, constants.W_OK)
    } catch {
      return createWarning(
        `${root} cannot be written by this user.`,
        'Change its owner or mode, unless tasks use only its subdirectories.',
      )
    }
    return createPass(root)
  })
}

export function checkCertificates({ config, status }: CheckContext) {
  const certificate = parseCertificate(loadTls(config))
  if (!certificate) return createPass('No certificate is configured.')
  const { validToDate, subjectAltName, subject } = certificate
  const { hostname } = new URL(
    status?.endpoint ?? new OriginPolicy(config).publicEndpoint ?? getDirectEndpoint(config, certificate),
  )
  // Behind a proxy, clients receive the proxy's certificate.
  const isDirect = config.trustProxy.length === 0 && !config.listenSocket
  if (isDirect && !coversHostname(certificate, hostname)) {
    return createWarning(
      `${config.tlsCert} is for ${subjectAltName ?? subject}, so clients that are sent to ${hostname} reject it.`,
      `Use a certificate for ${hostname}, or add the certificate's hostname to allowedHosts or publicUrl.`,
    )
  }
  const message = `${config.tlsCert} is valid until ${validToDate.toISOString().slice(0, 10)}.`
  const isExpiring = validToDate.getTime() - Date.now() < EXPIRY_WARNING_DAYS * 86_400_000
  return isExpiring ? createWarning(message, 'Renew it, then send the daemon SIGHUP.') : createPass(message)
}
