import type { BuildOptions, Plugin } from 'esbuild'
import { NAME } from '../../daemon/utils/package.ts'

const nodeOptions = {
  platform: 'node',
  target: 'node22',
  // Optional native add-ons of ws and pg.
  external: ['bufferutil', 'utf-8-validate', 'pg-native'],
} satisfies BuildOptions

/** Excludes zod's other locales, which would add 350 kB to each bundle. */
const zodEnglishOnly: Plugin = {
  name: 'zod-english-only',
  setup: (bundler) =>
    bundler.onLoad({ filter: /zod\/v4\/locales\/index\.js$/ }, () => ({
      contents: "export { default as en } from './en.js'",
    })),
}

/** A single file, because dsh may load it from any directory. */
export const pluginBundle = {
  ...nodeOptions,
  entryPoints: [{ in: 'plugin/index.ts', out: 'plugin' }],
  format: 'esm',
  plugins: [zodEnglishOnly],
  // Bundled CommonJS libraries call `require` for Node's own modules.
  banner: {
    js: "import { createRequire as __createRequire } from 'node:module'; const require = __createRequire(import.meta.url);",
  },
} satisfies BuildOptions

/** The CLI and the daemon, as one CommonJS bundle that `bin/dsh-sidecar.js` loads; the private dsh's preload; and a cluster's driver. */
export const cliBundle = {
  ...nodeOptions,
  entryPoints: [
    { in: 'daemon/cli/main.ts', out: 'cli' },
    { in: 'daemon/runtime/proxy-preload.ts', out: 'proxy-preload' },
    { in: 'daemon/cluster/postgres/driver.ts', out: 'postgres' },
  ],
  outExtension: { '.js': '.cjs' },
  format: 'cjs',
  plugins: [zodEnglishOnly],
  define: { 'import.meta.url': '__filename' },
  // Identifiers are not minified, so stack traces stay readable.
  minifyWhitespace: true,
  legalComments: 'none',
  lineLimit: 200,
} satisfies BuildOptions

/** The daemon passes this to `node -e` in an environment variable, which Linux limits to 128 KiB. */
export const gitHelperBundle = {
  ...nodeOptions,
  entryPoints: [{ in: 'daemon/git-helper/main.ts', out: 'git-helper' }],
  outExtension: { '.js': '.cjs' },
  format: 'cjs',
  minify: true,
  legalComments: 'none',
} satisfies BuildOptions

const browserOptions = {
  platform: 'browser',
  target: 'es2023',
  charset: 'utf8',
  loader: { '.css': 'text' },
  minify: true,
  legalComments: 'none',
} satisfies BuildOptions

/** The panel that the daemon serves at /ui, with its own copy of React. */
export const standalonePanelBundle = {
  ...browserOptions,
  entryPoints: [{ in: 'plugin/panel/standalone.tsx', out: 'ui' }],
  format: 'esm',
} satisfies BuildOptions

/**
 * The format of dsh's browser loader: a classic script that registers a CommonJS factory under the package
 * name. A different name, or a module that dsh does not provide, breaks dsh's entire UI.
 */
export const panelBundle = {
  ...browserOptions,
  entryPoints: [{ in: 'plugin/panel/index.tsx', out: 'client' }],
  format: 'cjs',
  external: ['react', 'react/jsx-runtime'],
  banner: {
    js: `window.__ModuleLoader__.load({ id: ${JSON.stringify(NAME)}, factory(require) { const module = {};`,
  },
  footer: { js: 'return module.exports } })' },
} satisfies BuildOptions
