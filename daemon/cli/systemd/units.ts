import { NAME, getPackagePath } from '../../utils/package.ts'
import { MODEL_KEY } from '../../runtime/checks.ts'
import { EXIT_CANNOT_START } from '../lifecycle.ts'
import { formatCommand, escapeValue, formatUnitFile, quoteWords, type Section } from './syntax.ts'
import type { Deployment } from './deployment.ts'

export const UNITS = { socket: `${NAME}.socket`, daemon: `${NAME}.service`, dsh: `${NAME}-dsh.service` }

/** Only system units can wait for it: a user's service manager has no such target. */
const NETWORK_TARGET = 'network-online.target'

/** Restrictions that user units support too. V8's JIT is incompatible with `MemoryDenyWriteExecute`. */
const SYSCALL_LIMITS: Section = {
  NoNewPrivileges: 'yes',
  LockPersonality: 'yes',
  RestrictAddressFamilies: 'AF_UNIX AF_INET AF_INET6',
  RestrictNamespaces: 'yes',
  RestrictRealtime: 'yes',
  RestrictSUIDSGID: 'yes',
  SystemCallArchitectures: 'native',
  SystemCallFilter: ['@system-service @pkey', '~@privileged @resources'],
  SystemCallErrorNumber: 'EPERM',
}

/**
 * Restrictions that only system units support. The daemon validates the real paths of roots and snapshots, so
 * it needs the same view of /home and /tmp as dsh: they are read-only, not hidden or private.
 */
const ISOLATION: Section = {
  CapabilityBoundingSet: '',
  PrivateDevices: 'yes',
  PrivateIPC: 'yes',
  ProtectClock: 'yes',
  ProtectControlGroups: 'yes',
  ProtectHome: 'read-only',
  ProtectHostname: 'yes',
  ProtectKernelLogs: 'yes',
  ProtectKernelModules: 'yes',
  ProtectKernelTunables: 'yes',
  ProtectProc: 'invisible',
  ProtectSystem: 'strict',
}

/** Returns unit file contents by name. Neither service depends on the other, so they restart independently. */
export function buildUnits(deployment: Deployment): Record<string, string> {
  const { dsh } = deployment
  return {
    [UNITS.socket]: buildSocketUnit(deployment),
    [UNITS.daemon]: buildDaemonUnit(deployment),
    ...(dsh && { [UNITS.dsh]: buildDshUnit(deployment, dsh) }),
  }
}

function buildSocketUnit({ listen }: Deployment): string {
  return formatUnitFile({
    Unit: { Description: `${NAME} MCP endpoint` },
    // `FreeBind` is needed because sockets are bound before network addresses are assigned.
    Socket: { ListenStream: escapeValue(listen), FreeBind: listen.startsWith('/') ? undefined : 'yes' },
    Install: { WantedBy: 'sockets.target' },
  })
}

function buildDaemonUnit(deployment: Deployment): string {
  const { user, home, serveArgs, config, writablePaths, compileCache, credentials } = deployment
  return formatUnitFile({
    Unit: {
      Description: `${NAME} daemon`,
      Requires: UNITS.socket,
      Wants: user && NETWORK_TARGET,
      After: user ? [UNITS.socket, NETWORK_TARGET] : UNITS.socket,
      RequiresMountsFor: user && quoteWords(...writablePaths, ...config.workspaceRoots),
      // Hitting the start limit stops a unit permanently, so restarts at `RestartSec` stay below it: a full disk
      // is transient. The limit ends the loop in which socket activation restarts a misconfigured daemon.
      StartLimitIntervalSec: '10',
      StartLimitBurst: '12',
    },
    Service: {
      Type: 'notify',
      // Notifications are sent by a child process, `systemd-notify`.
      NotifyAccess: 'all',
      // SQLite would put its temporary files in /var/tmp, which is read-only here.
      ...buildServiceSection(deployment, ['serve', '--quiet', ...serveArgs], { SQLITE_TMPDIR: home }),
      LoadCredential: formatCredentials(credentials.filter(([name]) => name !== MODEL_KEY)),
      ExecReload: 'kill -HUP $MAINPID',
      RestartSec: '1',
      WatchdogSec: '30',
      SyslogIdentifier: NAME,
      // Applies to lines without a priority prefix: startup errors, reload errors and crashes.
      SyslogLevel: 'err',
      UMask: '0077',
      // The watchdog sends SIGABRT, and a core dump would contain secrets.
      LimitCORE: '0',
      ...SYSCALL_LIMITS,
      ...(user && { ...ISOLATION, ReadWritePaths: quoteWords(...writablePaths, `-${compileCache}`) }),
    },
    Install: { WantedBy: getBootTarget(deployment), Also: UNITS.socket },
  })
}

/** Minimal hardening: dsh needs namespaces for its own sandbox, and its agents run the user's tools. */
function buildDshUnit(deployment: Deployment, { path, args }: NonNullable<Deployment['dsh']>): string {
  const { user, writablePaths, credentials } = deployment
  return formatUnitFile({
    Unit: {
      Description: `DeepSeek Harness, for ${NAME}`,
      Wants: user && NETWORK_TARGET,
      After: user && NETWORK_TARGET,
      RequiresMountsFor: user && quoteWords(...writablePaths),
      StartLimitIntervalSec: '0',
    },
    Service: {
      Type: 'exec',
      ...buildServiceSection(deployment, ['service', 'dsh', ...args], { PATH: path }),
      LoadCredential: formatCredentials(credentials.filter(([name]) => name === MODEL_KEY)),
      RestartSec: '2',
      KillMode: 'mixed',
      // Hides the user's service manager, which would run an agent's command outside the sandbox. The
      // resulting mount namespace also hides the credentials of other units.
      InaccessiblePaths: user && '-/run/user',
      // An OOM kill of one command must not stop the other tasks.
      OOMPolicy: 'continue',
      SyslogIdentifier: `${NAME}-dsh`,
    },
    Install: { WantedBy: getBootTarget(deployment) },
  })
}

function buildServiceSection(
  { user, home, cacheHome }: Deployment,
  args: string[],
  extraEnv: Record<string, string>,
): Section {
  const environment = { DSH_SIDECAR_HOME: home, ...(cacheHome && { XDG_CACHE_HOME: cacheHome }), ...extraEnv }
  return {
    User: user && escapeValue(user),
    ExecStart: formatCommand(
      process.execPath,
      '--disable-sigusr1',
      getPackagePath('bin/dsh-sidecar.js'),
      ...args,
    ),
    Environment: Object.entries(environment).map(([name, value]) => quoteWords(`${name}=${value}`)),
    Restart: 'always',
    RestartPreventExitStatus: String(EXIT_CANNOT_START),
  }
}

function formatCredentials(credentials: Deployment['credentials']): string[] {
  return credentials.map(([name, path]) => escapeValue(`${name}:${path}`))
}

function getBootTarget({ user }: Deployment): string {
  return user ? 'multi-user.target' : 'default.target'
}
