// Bundles the plugin, the panel, the CLI and the git helper into `dist/`. Libraries are bundled and therefore
// devDependencies: an installed package depends only on pnpm, which it runs as a subprocess.
import { mkdir, readdir, rm, writeFile } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { build, type BuildOptions } from 'esbuild'
import { getPackagePath } from '../daemon/utils/package.ts'
import {
  cliBundle,
  gitHelperBundle,
  panelBundle,
  pluginBundle,
  standalonePanelBundle,
} from './build/bundles.ts'
import { collectLicenses } from './build/licenses.ts'

const outputDirectory = getPackagePath('dist')
const commonOptions = {
  absWorkingDir: getPackagePath(),
  outdir: outputDirectory,
  bundle: true,
  logLevel: 'warning',
} as const

const results = await Promise.all(
  [pluginBundle, cliBundle, gitHelperBundle, panelBundle, standalonePanelBundle].map(
    (options: BuildOptions) => build({ ...commonOptions, ...options, metafile: true, write: false }),
  ),
)
const files = new Map(
  results.flatMap(({ outputFiles }) => outputFiles).map(({ path, text }) => [basename(path), text]),
)
files.set(
  'THIRD-PARTY-LICENSES.txt',
  collectLicenses(results.flatMap(({ metafile }) => Object.keys(metafile.inputs))),
)

// Overwrite, then prune, so that a running sidecar never sees an empty `dist/`.
await mkdir(outputDirectory, { recursive: true })
for (const [name, text] of files) await writeFile(join(outputDirectory, name), text)
for (const name of await readdir(outputDirectory))
  if (!files.has(name)) await rm(join(outputDirectory, name), { recursive: true })
