import { existsSync, readFileSync, realpathSync } from 'node:fs'
import { join } from 'node:path'
import { PROTOCOL_VERSION, type HostInfo } from '../shared/bridge.ts'
import { listAncestors } from '../shared/paths.ts'
import { getDefaultModel } from './catalog.ts'
import type { Context, Services } from './dsh/api.ts'
import { EXPECTED_APIS } from './dsh/versions.ts'
import { hasProcFilesystem } from './process-tracker.ts'

/** Matches the variables that dsh removes from a command's environment, except corepack's public keys. */
const SECRET_NAME_PATTERN = /^(?!COREPACK_INTEGRITY_KEYS$).*(KEY|TOKEN|SECRET|PASSWORD)/i

/** The directories of a dsh source checkout that hold its code. Its root is excluded, because it may have a `.env`. */
const CHECKOUT_DIRECTORIES = ['node_modules', 'packages', 'vendor', 'native']

/** Returns the directories that contain the package in `packageDirectory` and its dependencies. */
export function listInstallationDirectories(packageDirectory: string): string[] {
  const outermostModules = /^.*?\/node_modules(?=\/)/.exec(packageDirectory)?.[0]
  if (outermostModules) return [outermostModules]
  const checkout = listAncestors(packageDirectory).find((path) =>
    existsSync(join(path, 'pnpm-workspace.yaml')),
  )
  return [packageDirectory, ...(checkout ? CHECKOUT_DIRECTORIES.map((name) => join(checkout, name)) : [])]
}

/** Reads the package.json of the entry script, because dsh does not expose its version to plugins. */
function readInstallation(): { version: string; directories: string[] } {
  for (const directory of listAncestors(realpathSync(process.argv[1] ?? '/'))) {
    const manifestPath = join(directory, 'package.json')
    if (!existsSync(manifestPath)) continue
    const { version = 'unknown' } = JSON.parse(readFileSync(manifestPath, 'utf8')) as { version?: string }
    return { version, directories: listInstallationDirectories(directory) }
  }
  return { version: 'unknown', directories: [] }
}

// Read at module load, because an upgrade can replace the files of a running dsh. `hello` reports a failure.
const installationPromise = Promise.resolve().then(readInstallation)
installationPromise.catch(() => {})

function findMissingApis(ctx: Context): HostInfo['missing'] {
  const isMissing = (api: string) => {
    const [name, methods] = api.split('.')
    const service = ctx.get(name as keyof Services)
    return !service || methods?.split('|').every((method) => !(method in service))
  }
  return [
    ...EXPECTED_APIS.required.filter(isMissing).map((name) => ({ name, required: true })),
    ...EXPECTED_APIS.optional.filter(isMissing).map((name) => ({ name, required: false })),
    ...(hasProcFilesystem ? [] : [{ name: '/proc', required: false }]),
  ]
}

async function hasModelKey(ctx: Context): Promise<boolean | undefined> {
  const defaultProvider = getDefaultModel(ctx)?.provider
  const providers = ctx.get('llm')?.listConfigurableProviders?.()
  const namespace = providers?.find(({ provider }) => provider === defaultProvider)?.settingsNs
  const keyName = namespace && ctx.get('settings')?.get?.(namespace)?.apiKeyEnv
  return keyName ? (await ctx.get('credentials')?.describe(keyName))?.configured : undefined
}

export async function getHostInfo(ctx: Context, bootId: string, strayKeys: string[]): Promise<HostInfo> {
  const { version, directories } = await installationPromise
  const dshHome = ctx.get('dshHomePath')?.()
  return {
    protocol: PROTOCOL_VERSION,
    version,
    bootId,
    pid: process.pid,
    privateDirs: dshHome ? [dshHome, ...directories] : directories,
    dshHome,
    environment: Object.fromEntries(
      Object.entries(process.env).flatMap(([name, value = '']) =>
        SECRET_NAME_PATTERN.test(name) ? [] : [[name, value]],
      ),
    ),
    web: ctx.get('webServer') !== undefined,
    modelKey: await hasModelKey(ctx).catch(() => undefined),
    missing: findMissingApis(ctx),
    strayKeys,
  }
}
