import { join } from 'node:path'
import { Command } from 'commander'
import { AppError } from '../../../shared/errors.ts'
import { tryLock } from '../../database/lock.ts'
import { hasModelKey, requireFreeWebPort, prepareDshStart } from '../../runtime/checks.ts'
import { prepareDshLaunch, getPrivateDshHome } from '../../runtime/launch.ts'
import { copyPackage } from '../../runtime/package-copy.ts'
import { readProxySettings } from '../../runtime/proxy-settings.ts'
import { createSupervisor } from '../../runtime/supervisor.ts'
import { ensureServingHome } from '../home.ts'
import { EXIT_CANNOT_START, waitForStopSignal, type ReadyMessage } from '../lifecycle.ts'
import { buildListenArgs, createWebOption, addListenOptions, type ListenOptions } from '../options.ts'
import { printNotice } from '../output.ts'
import { getExitWithParentFlags, PACKAGE_DIR } from '../../utils/package.ts'

export const command = addListenOptions(new Command('up'))
  .description('run the daemon and a private dsh, and restart either when it exits')
  .addOption(createWebOption())
  .action(runSupervisors)

async function runSupervisors({ web, ...listenOptions }: ListenOptions & { web?: number }): Promise<void> {
  const home = ensureServingHome()
  // A separate lock is needed, because the daemon releases its own during a restart.
  if (!tryLock(join(home, 'up.lock'))) {
    throw new AppError(
      'conflict',
      `dsh-sidecar is already running in ${home}. Stop it first, or set DSH_SIDECAR_HOME to another directory.`,
    )
  }
  if (web !== undefined) await requireFreeWebPort(web)
  // Throws for an invalid proxy address, which would fail every start of dsh.
  readProxySettings(process.env)
  const packageDirectory = copyPackage(home)

  const dsh = createSupervisor({
    name: 'dsh',
    prepareLaunch: async (signal) => {
      const bin = await prepareDshStart(home, { signal, packageDirectory })
      return prepareDshLaunch({ bin, home, packageDirectory, webPort: web })
    },
  })
  // dsh starts second, so the endpoint is available sooner and a failed daemon start leaves no process.
  const daemon = superviseDaemon(packageDirectory, listenOptions, () => {
    if (!hasModelKey(home)) {
      printNotice(
        `No model key is set, so tasks are held. Set DEEPSEEK_API_KEY in the environment or in ${join(getPrivateDshHome(home), '.env')}, and start again.`,
      )
    }
    void dsh.start()
  })
  await Promise.race([
    waitForStopSignal(() => daemon.sendSignal('SIGHUP')),
    daemon.start().then((code) => (process.exitCode = code)),
  ])
  // Stop the daemon first, so that it dispatches no task to a dsh that is about to stop.
  await daemon.stop()
  await dsh.stop()
}

function superviseDaemon(packageDirectory: string, listenOptions: ListenOptions, onFirstReady: () => void) {
  let hasServed = false
  return createSupervisor({
    name: 'The daemon',
    prepareLaunch: () => ({
      command: process.execPath,
      args: [
        ...getExitWithParentFlags(packageDirectory),
        join(packageDirectory, 'bin/dsh-sidecar.js'),
        'serve',
        ...buildListenArgs(listenOptions),
        ...(hasServed ? ['--quiet'] : []),
      ],
      cwd: process.cwd(),
      env: { ...process.env, DSH_SIDECAR_INSTALLATION_DIR: PACKAGE_DIR },
    }),
    onMessage: (message) => {
      listenOptions.port = (message as ReadyMessage).chosenPort ?? listenOptions.port
      if (!hasServed) onFirstReady()
      hasServed = true
    },
    // The daemon has already printed the error.
    isFinal: (code) => code === EXIT_CANNOT_START || (!hasServed && code !== 0),
  })
}
