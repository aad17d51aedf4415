import base from './base.css'
import diff from './diff.css'
import views from './views.css'

/** Adds the panel's styles to the document. Returns a function that removes them. */
export function installStyles(): () => void {
  const sheet = new CSSStyleSheet()
  sheet.replaceSync([base, views, diff].join('\n'))
  document.adoptedStyleSheets.push(sheet)
  return () => {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((other) => other !== sheet)
  }
}
