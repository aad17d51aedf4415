// One small project for each language. Its `sourcePath` computes `base + 1`, and its test expects `base + 2`.
import { readdirSync } from 'node:fs'
import type { Files } from '../../scripts/harness/system.ts'

export interface Project {
  files: Files
  sourcePath: string
}

export const nodeProject: Project = {
  sourcePath: 'answer.js',
  files: {
    '.gitignore': 'node_modules\ndist\n.pnp.*\n.yarn/install-state.gz\n',
    'package.json': JSON.stringify({
      name: 'project',
      private: true,
      scripts: { build: 'mkdir -p dist && cp answer.js dist', test: 'node test.js' },
      dependencies: { mocklib: '1.0.0' },
    }),
    'answer.js': "module.exports = require('mocklib').base + 1\n",
    'test.js': "require('node:assert').equal(require('./dist/answer.js'), 42)\n",
  },
}

export const pythonProject: Project = {
  sourcePath: 'answer.py',
  files: {
    '.gitignore': '.venv\n__pycache__\n',
    'requirements.txt': 'mocklib==1.0.0\n',
    'pyproject.toml':
      '[project]\nname = "project"\nversion = "0.1.0"\nrequires-python = ">=3.9"\ndependencies = ["mocklib==1.0.0"]\n',
    'answer.py': 'import mocklib\nanswer = mocklib.base + 1\n',
    'test.py': 'from answer import answer\nassert answer == 42\n',
  },
}

export const rustProject: Project = {
  sourcePath: 'src/lib.rs',
  files: {
    '.gitignore': 'target\n',
    'Cargo.toml':
      '[package]\nname = "project"\nversion = "0.1.0"\nedition = "2021"\n[lib]\ntest = false\ndoctest = false\n[dependencies]\nmocklib = "1"\n',
    'src/lib.rs': 'pub const ANSWER: i32 = mocklib::BASE + 1;\n',
    'tests/answer.rs': '#[test]\nfn test_answer() { assert_eq!(project::ANSWER, 42); }\n',
  },
}

export const goProject: Project = {
  sourcePath: 'answer.go',
  files: {
    'go.mod': 'module project\n\ngo 1.19\n\nrequire example.test/mocklib v1.0.0\n',
    'answer.go': 'package project\n\nimport "example.test/mocklib"\n\nconst Answer = mocklib.Base + 1\n',
    'answer_test.go':
      'package project\n\nimport "testing"\n\nfunc TestAnswer(t *testing.T) { if Answer != 42 { t.Fatal(Answer) } }\n',
  },
}

/** The versions that Maven selects by default are not all in Debian's repository. */
function formatMavenPlugin(name: string): string {
  const artifactId = `maven-${name}-plugin`
  const version = readdirSync(`/usr/share/maven-repo/org/apache/maven/plugins/${artifactId}`)
    .toSorted((a, b) => a.localeCompare(b, 'en', { numeric: true }))
    .at(-1)
  return `<plugin><artifactId>${artifactId}</artifactId><version>${version}</version></plugin>`
}

export const createJavaProject = (): Project => ({
  sourcePath: 'src/main/java/Answer.java',
  files: {
    '.gitignore': 'target\n',
    'pom.xml': `<project><modelVersion>4.0.0</modelVersion>
      <groupId>example</groupId><artifactId>project</artifactId><version>0.1.0</version>
      <properties>
        <maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target>
        <failIfNoTests>true</failIfNoTests>
      </properties>
      <dependencies>
        <dependency><groupId>example</groupId><artifactId>mocklib</artifactId><version>1.0.0</version></dependency>
        <dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version></dependency>
      </dependencies>
      <build><plugins>${['resources', 'compiler', 'surefire'].map(formatMavenPlugin).join('')}</plugins></build>
    </project>`,
    'src/main/java/Answer.java': 'class Answer { static int value = mocklib.Library.base + 1; }\n',
    'src/test/java/AnswerTest.java':
      'public class AnswerTest { @org.junit.Test public void testAnswer() { org.junit.Assert.assertEquals(42, Answer.value); } }\n',
  },
})
