import { memo } from 'react'
import ReactMarkdown, { type Components } from 'react-markdown'
import remarkGfm from 'remark-gfm'
import { TextBlock } from '../components.tsx'
import { escapeControlCharacters } from '../control-characters.ts'

/** A longer text would block the page while it is parsed, so it is shown verbatim. */
const MAX_MARKDOWN_CHARS = 50_000

const COMPONENTS: Components = {
  // An agent's headings must not look like the page's own.
  h1: 'h3',
  h2: 'h3',
  a: ({ href, children }) => (
    <a href={href} title={href} target="_blank" rel="noreferrer">
      {children}
    </a>
  ),
  // Loading an image would send a request to a host that the agent chose. dsh's page has no policy against it.
  img: ({ src, alt }) => `![${alt}](${src})`,
  input: ({ checked }) => (checked ? '☑' : '☐'),
}

/** Renders an agent's Markdown. HTML in it is shown as text. */
export const Markdown = memo(function Markdown({ text }: { text: string }) {
  if (text.length > MAX_MARKDOWN_CHARS) return <TextBlock text={text} isProse />
  return (
    <div className="sc-markdown">
      <ReactMarkdown remarkPlugins={[remarkGfm]} components={COMPONENTS}>
        {escapeControlCharacters(text.replaceAll('\r\n', '\n'))}
      </ReactMarkdown>
    </div>
  )
})
