import { existsSync, globSync, readFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expect, test } from 'vitest'
import { PACKAGE_DIR } from '../../daemon/utils/package.ts'
import { buildReferencePages } from '../../scripts/docs/reference.ts'

const readPage = (path) => readFileSync(join(PACKAGE_DIR, path), 'utf8')

test('the generated pages match the definitions (npm run docs rewrites them)', async () => {
  for (const [path, text] of Object.entries(await buildReferencePages())) expect(readPage(path)).toBe(text)
})

test('every relative link has an existing target', () => {
  const links = globSync(['*.md', 'docs/*.md'], { cwd: PACKAGE_DIR }).flatMap((page) =>
    [...readPage(page).matchAll(/\]\((?!https?:|#)([^)#]+)/g)].map(([, target]) =>
      join(dirname(page), target),
    ),
  )
  expect(links.length).toBeGreaterThan(10)
  expect(links.filter((link) => !existsSync(join(PACKAGE_DIR, link)))).toEqual([])
})
