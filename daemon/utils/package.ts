import { statSync } from 'node:fs'
import { createRequire } from 'node:module'
import { dirname, join } from 'node:path'
import manifest from '../../package.json' with { type: 'json' }

export const NAME = manifest.name
export const VERSION = manifest.version

/** Formats a CLI invocation for a message. In a source checkout, `dsh-sidecar` is not on the PATH. */
export function formatCliCommand(args: string): string {
  return `${process.env.DSH_SIDECAR_COMMAND || NAME} ${args}`
}

/** The package's directory, whether it runs from source or from the bundle. */
export const PACKAGE_DIR = dirname(createRequire(import.meta.url).resolve('dsh-sidecar/package.json'))

/** Differs from `PACKAGE_DIR` in a daemon that `up` has started from a copy of the package. */
export const INSTALLATION_DIR = process.env.DSH_SIDECAR_INSTALLATION_DIR || PACKAGE_DIR

export function getPackagePath(...parts: string[]): string {
  return join(PACKAGE_DIR, ...parts)
}

/** Compares a running daemon with this installation. Also checks mtime: a git upgrade may keep the version. */
export function describeVersionMismatch(daemon: { version: string; startedAt: number }): string | undefined {
  if (daemon.version !== VERSION) return `It runs ${daemon.version}, and ${VERSION} is installed.`
  const isOlder = daemon.startedAt < statSync(getPackagePath('dist/cli.cjs')).mtimeMs
  return isOlder ? 'It was started before this build was installed.' : undefined
}

export function getPnpmPath(): string {
  // pnpm's only export is its manifest.
  return join(dirname(createRequire(import.meta.url).resolve('pnpm')), 'bin/pnpm.cjs')
}

/** pnpm would otherwise load compiled code from /tmp, which agents can write. */
export const PNPM_ENV = { NODE_DISABLE_COMPILE_CACHE: '1', npm_config_update_notifier: 'false' }

/** Returns Node flags that make a child process with an IPC channel exit when its parent exits. */
export function getExitWithParentFlags(packageDirectory: string): string[] {
  return ['--require', join(packageDirectory, 'daemon/runtime/assets/exit-with-parent.js')]
}

export const EXIT_WITH_PARENT_FLAGS = getExitWithParentFlags(PACKAGE_DIR)
