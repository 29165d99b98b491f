analyzer:
  exclude: [example/**] # it needs Flutter

formatter:
  page_width: 120
