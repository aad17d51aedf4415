import {
  existsSync,
  lstatSync,
  mkdirSync,
  readFileSync,
  renameSync,
  symlinkSync,
  unlinkSync,
  writeFileSync,
} from 'node:fs'
import { dirname, join } from 'node:path'
import { getExitWithParentFlags, NAME, PACKAGE_DIR } from '../utils/package.ts'
import { readProxySettings } from './proxy-settings.ts'

const DEFAULTS_BUNDLE = `${NAME}-defaults`
/** The bundles of dsh in each profile. Those of `web` are the same as in dsh's own template. */
const PROFILE_BUNDLES = {
  sidecar: ['@deepseek-ai/dsh-base'],
  web: ['@deepseek-ai/dsh-base', '@deepseek-ai/dsh-web-app'],
}

interface ProfileManifest {
  dsh: { profile: { bundles: string[] } }
}

export interface LaunchOptions {
  /** dsh's entry script, from `installDsh`. */
  bin: string
  home: string
  /** The package that provides the plugin. */
  packageDirectory?: string
  /** Serve dsh's web UI on this port. */
  webPort?: number
  /** Additional patch files, applied last. */
  patches?: string[]
  env?: NodeJS.ProcessEnv
}

export interface Launch {
  command: string
  args: string[]
  cwd: string
  env: NodeJS.ProcessEnv
}

/** The `DSH_HOME` of the private dsh. It is never shared: two dsh processes in one home corrupt its logs. */
export function getPrivateDshHome(home: string): string {
  return join(home, 'dsh')
}

/** Prepares the private dsh's home and returns its spawn options. With IPC, dsh exits with its parent. */
export function prepareDshLaunch(options: LaunchOptions): Launch {
  const { bin, home, packageDirectory = PACKAGE_DIR, webPort, patches = [], env = process.env } = options
  const dshHome = getPrivateDshHome(home)
  const assetsDirectory = join(packageDirectory, 'daemon/runtime/assets')
  const profile = webPort === undefined ? 'sidecar' : 'web'
  ensureProfile(dshHome, profile)
  linkPackage(dshHome, NAME, packageDirectory)
  linkPackage(dshHome, DEFAULTS_BUNDLE, join(assetsDirectory, 'defaults'))

  const patchFiles = [
    ...(profile === 'web' ? [] : [join(assetsDirectory, 'no-ui.yml')]),
    join(packageDirectory, 'cordis.yml'),
    ...patches,
  ]
  return {
    command: process.execPath,
    args: [
      ...getExitWithParentFlags(packageDirectory),
      ...(readProxySettings(env) ? ['--require', join(packageDirectory, 'dist/proxy-preload.cjs')] : []),
      bin,
      '--profile',
      profile,
      ...patchFiles.flatMap((file) => ['--patch', file]),
      ...(profile === 'web' ? ['--port', String(webPort), '--no-open'] : []),
    ],
    // dsh loads `.env` from its working directory, so that must not be a task's directory.
    cwd: dshHome,
    env: { ...env, DSH_HOME: dshHome, DSH_SIDECAR_HOME: home, DSH_TELEMETRY_DISABLED: '1' },
  }
}

/** Adds the defaults after dsh's own bundles. Keeps the rest of a profile, to which the user may have added plugins. */
function ensureProfile(dshHome: string, profile: keyof typeof PROFILE_BUNDLES): void {
  const path = join(dshHome, 'profiles', profile, 'package.json')
  const manifest = existsSync(path)
    ? (JSON.parse(readFileSync(path, 'utf8')) as ProfileManifest)
    : { private: true, dsh: { profile: { bundles: [...PROFILE_BUNDLES[profile]] } } }
  const { bundles } = manifest.dsh.profile
  if (bundles.includes(DEFAULTS_BUNDLE)) return
  const index = bundles.findLastIndex((name) => PROFILE_BUNDLES[profile].includes(name)) + 1
  bundles.splice(index, 0, DEFAULTS_BUNDLE)
  mkdirSync(dirname(path), { recursive: true, mode: 0o700 })
  // Write atomically: a partial manifest would never be replaced, and dsh would fail to start.
  writeFileSync(`${path}.new`, JSON.stringify(manifest, null, 2), { flush: true })
  renameSync(`${path}.new`, path)
}

/** Lets every profile resolve `directory` by `name`, which is how dsh finds a bundle and a plugin's panel. */
function linkPackage(dshHome: string, name: string, directory: string): void {
  const link = join(dshHome, 'profiles/node_modules', name)
  mkdirSync(dirname(link), { recursive: true })
  if (lstatSync(link, { throwIfNoEntry: false })) unlinkSync(link)
  symlinkSync(directory, link)
}
