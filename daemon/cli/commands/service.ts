import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { Command } from 'commander'
import { AppError } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { getConfigPath, getEnvName, readSecretFile } from '../../config/layers.ts'
import { loadConfig } from '../../config/load.ts'
import { CONFIG_KEYS, SECRET_KEYS } from '../../config/schema.ts'
import { hasModelKey, requireFreeWebPort, MODEL_KEY, prepareDshStart } from '../../runtime/checks.ts'
import { prepareDshLaunch, getPrivateDshHome } from '../../runtime/launch.ts'
import { ensureServingHome } from '../home.ts'
import { EXIT_CANNOT_START } from '../lifecycle.ts'
import { collectValues, createWebOption, addListenOptions } from '../options.ts'
import { printNotice } from '../output.ts'
import { ensureSandbox } from '../sandbox/download.ts'
import { validateStartupConfig } from '../startup-checks.ts'
import { resolveAccount, runAsAccount } from '../systemd/account.ts'
import {
  parseCredential,
  planDeployment,
  prepareDirectories,
  rejectUnusedCredentials,
  type DeploymentOptions,
  type Deployment,
} from '../systemd/deployment.ts'
import { removeUnits, getUnitDirectory, writeUnits, type UnitLocation } from '../systemd/files.ts'
import { UNITS, buildUnits } from '../systemd/units.ts'

interface InstallOptions extends DeploymentOptions, UnitLocation {
  runAs?: string
  credential?: string[]
  print?: boolean
}

export const command = new Command('service').description('run under systemd: write or remove the units')

const addSubcommand = (name: string) =>
  command
    .command(name)
    .option('--system', 'system units, in /etc/systemd/system (default: your user units)')
    .option('--dir <directory>', 'the directory of the units, if not the default')

addListenOptions(addSubcommand('install'))
  .description('write a socket and a hardened service for the daemon, and print the start commands')
  .option('--dsh', 'also write a service for a private dsh')
  .addOption(createWebOption())
  .option('--run-as <user>', 'the user that system units run as (default: you, or the user who ran sudo)')
  .option(
    '--credential <name=file>',
    `a secret for systemd to pass in, such as ${MODEL_KEY}; repeatable`,
    collectValues,
  )
  .option('--print', 'print the units, and write nothing')
  .action(installService)

addSubcommand('remove')
  .alias('uninstall')
  .description('remove the units; tasks, tokens and config stay')
  .action(removeService)

command
  .command('dsh')
  .description('run only the private dsh, as its unit does')
  .addOption(createWebOption())
  .action(execDsh)

async function installService(options: InstallOptions): Promise<void> {
  const { system, runAs, print: isDryRun, credential = [] } = options
  if (runAs && !system)
    throw new AppError('invalid_input', 'User units run as you. Add --system, or omit --run-as.')
  const account = system ? resolveAccount(runAs) : undefined
  const credentials = credential.map(parseCredential)
  const { units, warnings } = await runAsAccount(account, async () => {
    const deployment = await planDeployment(options, account?.username, credentials)
    const { config } = deployment
    rejectUnusedCredentials(deployment)
    const unitFiles = buildUnits(deployment)
    const isCredential = (name: string) => deployment.credentialNames.includes(name)
    const webhooks = isCredential('webhooks') ? [] : config.webhooks
    await validateStartupConfig({ ...config, webhooks }, deployment.home, isCredential)
    if (!isDryRun) prepareDirectories(deployment)
    // For another user only the effective uid has changed, so dsh's unit runs this check instead.
    if (!isDryRun && process.getuid?.() === process.geteuid?.()) await ensureSandbox(config)
    return { units: unitFiles, warnings: getWarnings(deployment, options) }
  })

  if (isDryRun) {
    for (const [name, text] of Object.entries(units)) console.log(`# ${name}\n${text}`)
  } else {
    const directory = getUnitDirectory(options)
    const names = Object.keys(units).join(' ')
    writeUnits(directory, units)
    const steps = formatSystemctl(options, 'daemon-reload', `enable ${names}`, `restart ${names}`)
    const lingerSteps = system ? [] : ['loginctl enable-linger  # to keep them running after you log out']
    console.log([`Wrote the units in ${directory}. Start them with:`, steps, ...lingerSteps].join('\n  '))
    console.log(
      `Then, as ${account?.username ?? 'yourself'}, connect a client: ${formatCliCommand('connect hermes')}`,
    )
  }
  for (const line of warnings) printNotice(line)
}

/** Returns warnings about problems that would otherwise appear only when the first task fails. */
function getWarnings({ home, dsh, credentialNames }: Deployment, location: UnitLocation): string[] {
  const configVariables = CONFIG_KEYS.filter((key) => !credentialNames.includes(key)).flatMap((key) =>
    [getEnvName(key), `${getEnvName(key)}_FILE`]
      .filter((name) => process.env[name])
      .map((name) => ({ key, name })),
  )
  const dshEnvNames = Object.keys(process.env).filter(
    (name) => name.startsWith('DEEPSEEK_') && name !== MODEL_KEY,
  )
  // The unit does not inherit this environment, so `hasModelKey` must ignore it.
  delete process.env[MODEL_KEY]
  const hasKey = credentialNames.includes(MODEL_KEY) || hasModelKey(home)
  return [
    ...configVariables.map(
      ({ key, name }) =>
        `Units do not inherit ${name}. ${SECRET_KEYS.includes(key) ? `Pass --credential ${key}=FILE` : `Set ${key} in ${getConfigPath(home)}`}.`,
    ),
    dsh &&
      dshEnvNames.length > 0 &&
      `Units do not inherit ${dshEnvNames.join(', ')}. Add what dsh needs with \`${formatSystemctl(location, `edit ${UNITS.dsh}`)}\`.`,
    dsh &&
      !hasKey &&
      `dsh has no model key. Pass --credential ${MODEL_KEY}=FILE, or set it in ${join(getPrivateDshHome(home), '.env')}.`,
    !dsh &&
      `Your own dsh needs the plugin: ${formatCliCommand('bundle add')}. For a private dsh instead, pass --dsh.`,
  ].filter((line) => typeof line === 'string')
}

function removeService(location: UnitLocation): void {
  const directory = getUnitDirectory(location)
  const names = removeUnits(directory)
  if (names.length === 0) {
    return printNotice(
      `There are no generated units in ${directory}.${location.system ? '' : ' For system units, pass --system.'}`,
    )
  }
  const steps = formatSystemctl(location, `stop ${names.join(' ')}`, 'daemon-reload')
  console.log(`Removed the units from ${directory}. If they are running, stop them with:\n  ${steps}`)
}

/** Formats one systemctl invocation per element of `subcommands`, on indented lines. */
function formatSystemctl({ system }: UnitLocation, ...subcommands: string[]): string {
  return subcommands.map((args) => `${system ? 'sudo systemctl' : 'systemctl --user'} ${args}`).join('\n  ')
}

/** Replaces this process with execve, so that systemd's signals and restarts apply to dsh itself. */
async function execDsh({ web }: { web?: number }): Promise<void> {
  const home = ensureServingHome()
  await ensureSandbox(loadConfig({ home }).config).catch((error: unknown) => {
    process.exitCode = EXIT_CANNOT_START
    throw error
  })
  const bin = await prepareDshStart(home)
  if (web !== undefined) await requireFreeWebPort(web)
  const { CREDENTIALS_DIRECTORY: credentials, ...inheritedEnv } = process.env
  const keyFile = credentials && join(credentials, MODEL_KEY)
  if (keyFile && existsSync(keyFile)) inheritedEnv[MODEL_KEY] = readSecretFile(keyFile, MODEL_KEY)
  const { command: node, args, cwd, env } = prepareDshLaunch({ bin, home, webPort: web, env: inheritedEnv })
  if (!process.execve)
    throw new AppError('unavailable', `This system is not supported. Run: ${formatCliCommand('up')}`)
  process.chdir(cwd)
  process.execve(node, [node, ...args], env)
}
