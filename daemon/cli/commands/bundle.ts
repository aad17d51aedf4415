import { spawnSync } from 'node:child_process'
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync } from 'node:fs'
import { delimiter, dirname, join } from 'node:path'
import { Command } from 'commander'
import { getCacheDirectory } from '../../../bin/cache-dir.js'
import { expandPath, getSidecarHome } from '../../../shared/home.ts'
import { AppError, getErrno, getErrorMessage } from '../../../shared/errors.ts'
import { formatCliCommand, NAME, getPackagePath, getPnpmPath, PNPM_ENV } from '../../utils/package.ts'
import { quoteValue } from '../../utils/parse.ts'
import { printNotice } from '../output.ts'
import { getUserDshHome } from '../home.ts'

/** dsh creates this profile on first use. It creates others too, but without the presets that tasks need. */
const WEB_PROFILE = 'web'

interface Target {
  profile: string
  dsh: string
}

export const command = new Command('bundle').description(
  'add the plugin to your own dsh installation, or remove it',
)

const addSubcommand = (name: string) =>
  command
    .command(name)
    .option('--profile <name>', "dsh's profile, in $DSH_HOME", WEB_PROFILE)
    .option('--dsh <executable>', 'the dsh executable, if it is not on PATH', 'dsh')

addSubcommand('add').description('link this installation into a profile').action(addPlugin)
addSubcommand('remove').description('remove the plugin from a profile').action(removePlugin)

function addPlugin(target: Target): void {
  const directory = join(getUserDshHome(), 'profiles', target.profile)
  if (target.profile !== WEB_PROFILE && !existsSync(directory)) {
    throw new AppError(
      'not_found',
      `dsh has no profile ${quoteValue(target.profile)} in ${dirname(directory)}. Pass an existing --profile, or set DSH_HOME.`,
    )
  }
  // A link requires no network, and keeps the plugin at the daemon's version across upgrades.
  runPluginCommand(target, 'add', `link:${getPackagePath()}`)
  console.log(`Added the plugin to ${directory}. Restart dsh, and run: ${formatCliCommand('serve')}`)
  if (getSidecarHome() !== getSidecarHome({}))
    printNotice(`Start dsh with DSH_SIDECAR_HOME set to ${getSidecarHome()}.`)
}

function removePlugin(target: Target): void {
  const directory = join(getUserDshHome(), 'profiles', target.profile)
  if (!hasPlugin(join(directory, 'package.json')))
    return printNotice(`${directory} does not have the plugin.`)
  runPluginCommand(target, 'remove', NAME)
  console.log(`Removed the plugin from ${directory}. Restart dsh.`)
}

function hasPlugin(manifest: string): boolean {
  try {
    const { dependencies = {} } = JSON.parse(readFileSync(manifest, 'utf8')) as { dependencies?: object }
    return NAME in dependencies
  } catch (error) {
    if (getErrno(error) === 'ENOENT') return false
    throw new AppError(
      'invalid_input',
      `Cannot read ${manifest} (${getErrorMessage(error)}). Repair it first.`,
    )
  }
}

/** `dsh plugin` runs `pnpm` from PATH. The bundled one is last, so a profile keeps the pnpm that created it. */
function runPluginCommand({ profile, dsh }: Target, ...args: string[]): void {
  mkdirSync(getCacheDirectory(), { recursive: true })
  const binDirectory = mkdtempSync(join(getCacheDirectory(), 'tools-'))
  try {
    symlinkSync(getPnpmPath(), join(binDirectory, 'pnpm'))
    const PATH = [process.env.PATH, binDirectory, dirname(process.execPath)].filter(Boolean).join(delimiter)
    const executable = dsh.includes('/') ? expandPath(dsh) : dsh
    const env = { ...process.env, ...PNPM_ENV, PATH }
    const dshArgs = ['plugin', `--profile=${profile}`, ...args]
    const { error, status, stdout, stderr } = spawnSync(executable, dshArgs, { env, encoding: 'utf8' })
    if (error) {
      const alternative = args[0] === 'add' ? `, or use a private one: ${formatCliCommand('up')}` : '.'
      throw new AppError(
        'not_found',
        `Cannot run ${quoteValue(dsh)} (${getErrno(error)}). Pass the executable with --dsh${alternative}`,
      )
    }
    if (status === 0) return
    process.stderr.write(stdout + stderr)
    throw new AppError('operation_failed', `\`dsh plugin ${args[0]}\` failed; the cause is above.`)
  } finally {
    rmSync(binDirectory, { recursive: true })
  }
}
