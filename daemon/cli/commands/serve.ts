import { setFlagsFromString } from 'node:v8'
import { Command, Option } from 'commander'
import { AppError, getErrorMessage } from '../../../shared/errors.ts'
import { loadConfig } from '../../config/load.ts'
import { printStartupBanner } from '../startup-banner.ts'
import { ensureServingHome } from '../home.ts'
import { EXIT_CANNOT_START, waitForStopSignal, type ReadyMessage } from '../lifecycle.ts'
import { addListenOptions, type ListenOptions } from '../options.ts'
import { printNotice } from '../output.ts'
import { ensureSandbox } from '../sandbox/download.ts'
import { saveStorePath } from '../store-access.ts'
import { notifyReady } from '../systemd/notify.ts'

export const command = addListenOptions(new Command('serve'))
  .description('run only the daemon, for your own dsh that has the plugin')
  .addOption(new Option('--quiet', 'print no startup banner').hideHelp())
  .action(runDaemon)

async function runDaemon({ quiet, ...options }: ListenOptions & { quiet?: boolean }): Promise<void> {
  const stopSignal = waitForStopSignal(() => {
    startup
      .then(({ daemon }) => daemon.reload())
      .catch((error) =>
        printNotice(`Not reloaded, so the previous config remains active. ${getErrorMessage(error)}`),
      )
  })
  const startup = startWithOptions(options).catch((error) => {
    // `unavailable` errors, such as a full disk, are transient and allow a restart.
    if (error instanceof AppError && error.code !== 'unavailable') process.exitCode = EXIT_CANNOT_START
    throw error
  })
  const { daemon, home } = await startup
  // With V8's default heap growth, a steady load more than doubles the resident memory. These flags set no limit.
  setFlagsFromString('--semi-space-growth-factor=1 --heap-growing-percent=50')
  try {
    const { endpoint, startupConfig: config } = daemon
    saveStorePath(home, config)
    if (!quiet) await printStartupBanner(home, daemon)
    const chosenPort = (config.port === 0 && Number(URL.parse(endpoint ?? '')?.port)) || undefined
    if (process.connected) process.send?.({ endpoint, chosenPort } satisfies ReadyMessage)
    notifyReady(endpoint ? `Serving ${endpoint}` : 'Running, with the MCP listener off')
    await stopSignal
  } finally {
    await daemon.close()
  }
  process.exit()
}

async function startWithOptions({ host, port, root }: ListenOptions) {
  const home = ensureServingHome()
  const flags = { host, port, workspaceRoots: root }
  // The daemon's systemd unit forbids namespaces. `service install` and dsh's unit run this check instead.
  if (!process.env.NOTIFY_SOCKET) await ensureSandbox(loadConfig({ home, flags }).config)
  // Imported here, so that `status`, `stdio` and the other clients do not load the daemon's modules.
  const { startDaemon } = await import('../../app.ts')
  return { home, daemon: await startDaemon({ home, flags }) }
}
